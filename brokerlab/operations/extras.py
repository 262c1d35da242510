"""The packages that only some operations need."""

import importlib.util

from brokerlab.errors import InputError


def require(module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise InputError(f"this needs the package {module}: install brokerlab with its extra, as `.[operations]`")
