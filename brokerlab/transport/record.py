"""An event as bytes, the same for both brokers."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

Headers = Collection[tuple[str, Any]]

FORMAT = "1"
FORMAT_HEADER = "brokerlab-format"
"""Absent means format 1, which saves a header on every event and lets other programs' events in."""
PRIORITY_HEADER = "brokerlab-priority"


@dataclass(slots=True, eq=False)
class Record:
    id: str | None
    key: bytes | None
    body: bytes | None
    """None is a tombstone, which says that the key is deleted."""
    headers: Headers = ()
    shard: int | None = None
    """Where the record goes or came from. None lets the key decide."""
    properties: Any = None
    """AMQP properties to keep when a record is copied."""


def text(value: Any) -> str:
    """A header's value as text, whatever type the writer gave it."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


class BinaryKey(str):
    """A key that is not UTF-8, such as a Java `Long`. It prints with escapes, and is sent on as its own bytes."""

    raw: bytes

    @classmethod
    def of(cls, raw: bytes) -> "BinaryKey":
        key = cls(text(raw))
        key.raw = raw
        return key
