"""Where downloads and broker data live."""

import os
from pathlib import Path

import platformdirs

from brokerlab.errors import InputError


def _made(variable: str, default: Path) -> Path:
    folder = Path(os.environ.get(variable) or default).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {folder}: {error.strerror}; set {variable} to another folder") from None
    return folder


def cache() -> Path:
    return _made("BROKERLAB_CACHE", platformdirs.user_cache_path("brokerlab"))


def home() -> Path:
    return _made("BROKERLAB_HOME", platformdirs.user_state_path("brokerlab"))
