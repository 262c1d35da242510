"""A Kafka dead letter has Spring Kafka's headers, so that either side reads the other's letters."""

import struct
from dataclasses import replace

from brokerlab.consumers.contract import Delivery, Failure
from brokerlab.consumers.dead_letters import FORMAT, OURS, SPRING, DeadLetter, Origin, header_number, original_headers
from brokerlab.transport.record import Record, text

_TIMESTAMP_TYPES = {0: "NoTimestampType", 1: "CreateTime", 2: "LogAppendTime"}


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
    headers = original_headers(delivery.headers) + [(SPRING + name, value) for name, value in cause.items()]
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
        replace(record, headers=original_headers(record.headers)),
        Origin(
            words(SPRING + "original-topic"),
            number(SPRING + "original-partition"),
            number(SPRING + "original-offset"),
        ),
        words(SPRING + "original-consumer-group"),
        header_number(found.get(OURS + "attempts")),
        words(SPRING + "exception-fqcn") or "",
        words(SPRING + "exception-message") or "",
        words(SPRING + "exception-stacktrace") or "",
    )
