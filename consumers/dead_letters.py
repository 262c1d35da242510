"""A dead letter, and how its cause and origin are written as headers.

Kafka's are Spring Kafka's, so that either side reads the other's letters. RabbitMQ's own `x-death` is read too.
"""

import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from brokerlab.consumers.contract import Delivery, Failure
from brokerlab.errors import BrokerError, Unreachable
from brokerlab.producers.contract import Sender, send_all
from brokerlab.transport.record import Headers, Record, text

SPRING = "kafka_dlt-"
OURS = "brokerlab-dlt-"
FORMAT = "1"
_TIMESTAMP_TYPES = {0: "NoTimestampType", 1: "CreateTime", 2: "LogAppendTime"}
_DEATH_HEADERS = ("x-death", "x-first-death-", "x-last-death-", "x-delivery-count", "x-acquired-count")


@dataclass(frozen=True)
class Origin:
    topic: str | None
    shard: int | None
    offset: int | None


@dataclass(frozen=True)
class DeadLetter:
    position: str
    """Its place among the dead letters, which no other letter of the group has."""
    record: Record
    """The original id, key, bytes and headers."""
    origin: Origin
    group: str | None
    attempts: int | None
    error_type: str
    message: str
    trace: str

    @property
    def id(self) -> str | None:
        return self.record.id

    @property
    def names(self) -> set[str | None]:
        """What it can be chosen by."""
        return {self.id, f"@{self.position}"}

    @property
    def reason(self) -> str:
        return ": ".join(part for part in (self.error_type, self.message) if part)

    def without_body(self) -> "DeadLetter":
        return replace(self, record=Record(self.record.id, self.record.key, None), trace="")


def _original(headers: Headers) -> list[tuple[str, Any]]:
    added = (SPRING, OURS, "x-stream-offset", *_DEATH_HEADERS)
    return [(name, value) for name, value in headers if not text(name).startswith(added)]


def kafka_letter(delivery: Delivery, failure: Failure, group_id: str) -> Record:
    message = delivery.token
    kind, timestamp = message.timestamp()
    cause = {
        "original-topic": message.topic(),
        "original-partition": struct.pack(">i", message.partition()),
        "original-offset": struct.pack(">q", message.offset()),
        "original-timestamp": struct.pack(">q", timestamp),
        "original-timestamp-type": _TIMESTAMP_TYPES[kind],
        "original-consumer-group": group_id,
        "exception-fqcn": failure.error_type,
        "exception-message": failure.message,
        "exception-stacktrace": failure.trace,
    }
    headers = _original(delivery.headers) + [(SPRING + name, value) for name, value in cause.items()]
    headers += [(OURS + "format", FORMAT), (OURS + "attempts", str(failure.attempts))]
    return Record(delivery.id, delivery.key, delivery.body, headers)


def read_kafka_letter(position: str, record: Record) -> DeadLetter:
    found = dict(record.headers)  # Spring appends at each failure, so the last counts

    def words(name: str) -> str | None:
        return None if found.get(name) is None else text(found[name])

    def number(name: str) -> int | None:
        return int.from_bytes(found[name], signed=True) if found.get(name) else None

    return DeadLetter(
        position,
        replace(record, headers=_original(record.headers)),
        Origin(
            words(SPRING + "original-topic"),
            number(SPRING + "original-partition"),
            number(SPRING + "original-offset"),
        ),
        words(SPRING + "original-consumer-group"),
        _count(found.get(OURS + "attempts")),
        words(SPRING + "exception-fqcn") or "",
        words(SPRING + "exception-message") or "",
        words(SPRING + "exception-stacktrace") or "",
    )


def amqp_letter(delivery: Delivery, failure: Failure, topic: str, group: str) -> Record:
    cause = {
        "format": FORMAT,
        "topic": topic,
        "shard": delivery.shard,
        "offset": delivery.offset,
        "group": group,
        "attempts": failure.attempts,
        "error-type": failure.error_type,
        "error-message": failure.message,
        "error-trace": failure.trace,
    }
    headers = _original(delivery.headers) + [(OURS + n, v) for n, v in cause.items() if v is not None]
    return Record(delivery.id, delivery.key, delivery.body, headers, None, delivery.properties)


def read_amqp_letter(position: str, record: Record, topic: str, group: str) -> DeadLetter:
    found = dict(record.headers)
    original = replace(record, headers=_original(record.headers))
    if OURS + "format" in found:
        origin = Origin(topic, _count(found.get(OURS + "shard")), _count(found.get(OURS + "offset")))
        kind, message, trace = (text(found.get(f"{OURS}error-{n}", "")) for n in ("type", "message", "trace"))
        return DeadLetter(position, original, origin, group, _count(found.get(OURS + "attempts")), kind, message, trace)
    deaths = found.get("x-death")
    death = deaths[0] if isinstance(deaths, list) and deaths and isinstance(deaths[0], dict) else {}
    reason = text(death.get("reason") or found.get("x-last-death-reason") or "unknown")
    queue = text(death.get("queue") or found.get("x-last-death-queue") or "")
    shard = _count(queue.split(":")[3]) if queue.count(":") >= 3 else 0
    message = f"dead-lettered by RabbitMQ from {queue}" if queue else ""
    return DeadLetter(position, original, Origin(topic, shard, None), group, None, reason, message, "")


def _count(value: Any) -> int | None:
    return int(text(value)) if text(value).isdecimal() and len(text(value)) < 20 else None


class LetterWriter:
    """Opens its sender at the first letter: most consumers never need one."""

    def __init__(self, connect: Callable[[], Sender], letter: Callable[[Delivery, Failure], Record]) -> None:
        self._connect, self._letter = connect, letter
        self._sender: Sender | None = None
        self._lock = threading.Lock()

    def write(self, delivery: Delivery, failure: Failure) -> None:
        with self._lock:
            sender = self._sender = self._sender or self._connect()
        (receipt,) = send_all(sender, [self._letter(delivery, failure)])
        if receipt.outcome != "confirmed":
            kind = BrokerError if receipt.permanent else Unreachable
            raise kind(f"cannot write the dead letter of event {delivery.id!r}: {receipt.reason}")

    def close(self) -> None:
        if self._sender:
            self._sender.close()
