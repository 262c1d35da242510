"""The codec contract, and the two codecs that need no schema."""

import json
from typing import Any, Protocol

from brokerlab.errors import InputError, Undecodable


class Codec(Protocol):
    """Turns values into an event's bytes and back. Safe to share between threads."""

    def encode(self, value: Any) -> bytes:
        """Raise InputError for a value that does not fit."""

    def decode(self, body: bytes) -> Any:
        """Raise Undecodable for bytes that do not fit."""


class JsonCodec:
    """UTF-8 JSON."""

    def encode(self, value: Any) -> bytes:
        try:
            return json.dumps(value, allow_nan=False, ensure_ascii=False, separators=(",", ":")).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"the value is not JSON: {error}") from None

    def decode(self, body: bytes) -> Any:
        try:
            return json.loads(body)
        except (ValueError, RecursionError) as error:
            raise Undecodable(f"not JSON: {error}") from None


class BytesCodec:
    """Values are bytes, passed through untouched."""

    def encode(self, value: Any) -> bytes:
        if not isinstance(value, bytes | bytearray | memoryview):
            raise InputError(f"the value must be bytes, not {type(value).__name__}")
        return bytes(value)

    def decode(self, body: bytes) -> bytes:
        return body
