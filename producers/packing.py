"""Turns what a caller hands to `send` into a record, or refuses it."""

import itertools
import os
from collections.abc import Mapping
from typing import Any

from brokerlab.errors import InputError
from brokerlab.schemas.codecs import Codec
from brokerlab.transport.record import PRIORITY_HEADER, Record

MAX_NAME_BYTES = 255
MAX_ENVELOPE_BYTES = 32_000
"""The key and headers. AMQP carries them in one frame, which a dead letter's headers must fit in too."""

UserHeaders = Mapping[str, str | bytes]


class Packer:
    def __init__(self, codec: Codec, size_limit: int) -> None:
        self._codec, self._size_limit = codec, size_limit
        self._prefix, self._counter = os.urandom(10).hex(), itertools.count(1)

    def pack(
        self, value: Any, key: str | None, id: str | None, headers: UserHeaders | None, priority: int | None = None
    ) -> Record:
        if id is None:
            id = f"{self._prefix}-{next(self._counter)}"
        elif type(id) is str and id.isascii() and 0 < len(id) <= MAX_NAME_BYTES:
            pass
        elif not 0 < len(_utf8(id, "id")) <= MAX_NAME_BYTES:
            raise InputError(f"the id must have 1 to {MAX_NAME_BYTES} bytes")
        key_bytes = key.encode() if type(key) is str and key.isascii() else None if key is None else _utf8(key, "key")
        envelope = len(key_bytes) if key_bytes else 0
        for name, content in headers.items() if headers else ():
            if not 0 < len(_utf8(name, "name of a header")) <= MAX_NAME_BYTES:
                raise InputError(f"the name of a header must have 1 to {MAX_NAME_BYTES} bytes")
            if name.startswith("brokerlab-") or name in ("CC", "BCC"):
                raise InputError(f"the header name {name} is reserved")
            raw = content if isinstance(content, bytes) else _utf8(content, f"header {name}")
            envelope += len(name.encode()) + len(raw) + 10
        if envelope > MAX_ENVELOPE_BYTES:
            raise InputError(f"the key and headers have {envelope:,} bytes; the limit is {MAX_ENVELOPE_BYTES:,}")
        body = self._codec.encode(value)
        size = len(body) + envelope + len(id)
        if size > self._size_limit:
            raise InputError(f"the event has {size:,} bytes; the limit is {self._size_limit:,}")
        if priority is not None:
            if not isinstance(priority, int) or not 0 <= priority <= 9:
                raise InputError(f"the priority must be from 0 to 9, not {priority!r}")
            headers = {**(headers or {}), PRIORITY_HEADER: str(int(priority))}
        return Record(id, key_bytes, body, list(headers.items()) if headers else ())


def _utf8(value: object, what: str) -> bytes:
    if not isinstance(value, str):
        raise InputError(f"the {what} must be text, not {type(value).__name__}")
    try:
        return value.encode()
    except UnicodeEncodeError:
        raise InputError(f"the {what} is not valid Unicode") from None
