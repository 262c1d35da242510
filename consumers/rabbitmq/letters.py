"""How an AMQP dead letter holds its cause and origin. RabbitMQ's own `x-death` is read too."""

from dataclasses import replace

from brokerlab.consumers.contract import Delivery, Failure
from brokerlab.consumers.dead_letters import FORMAT, OURS, DeadLetter, Origin, header_number, original_headers
from brokerlab.transport.record import Record, text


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
    headers = original_headers(delivery.headers) + [(OURS + n, v) for n, v in cause.items() if v is not None]
    return Record(delivery.id, delivery.key, delivery.body, headers, None, delivery.properties)


def read_amqp_letter(position: str, record: Record, topic: str, group: str) -> DeadLetter:
    found = dict(record.headers)
    original = replace(record, headers=original_headers(record.headers))
    if OURS + "format" in found:
        origin = Origin(topic, header_number(found.get(OURS + "shard")), header_number(found.get(OURS + "offset")))
        kind, message, trace = (text(found.get(f"{OURS}error-{n}", "")) for n in ("type", "message", "trace"))
        return DeadLetter(
            position, original, origin, group, header_number(found.get(OURS + "attempts")), kind, message, trace
        )
    deaths = found.get("x-death")
    death = deaths[0] if isinstance(deaths, list) and deaths and isinstance(deaths[0], dict) else {}
    reason = text(death.get("reason") or found.get("x-last-death-reason") or "unknown")
    queue = text(death.get("queue") or found.get("x-last-death-queue") or "")
    shard = header_number(queue.split(":")[3]) if queue.count(":") >= 3 else 0
    message = f"dead-lettered by RabbitMQ from {queue}" if queue else ""
    return DeadLetter(position, original, Origin(topic, shard, None), group, None, reason, message, "")
