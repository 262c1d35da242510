"""The producer's side of a trial."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from brokerlab.producers.contract import Receipt, SendError
from brokerlab.schemas.codecs import Codec
from brokerlab.trials.history import digest
from brokerlab.trials.roles import Sending, Venue

GARBAGE = b"\xff\x00 these bytes are no event"


class _Garbling:
    def __init__(self, codec: Codec) -> None:
        self._codec, self.decode = codec, codec.decode

    def encode(self, value: Any) -> bytes:
        return GARBAGE if value is GARBAGE else self._codec.encode(value)


def run_sender(venue: Venue, name: str, orders: Iterator[Sending]) -> None:
    record = venue.recorder()

    def note(receipt: Receipt) -> None:
        why = {"reason": receipt.reason} if receipt.reason else {}
        record("outcome", id=receipt.id, outcome=receipt.outcome, shard=receipt.shard, **why)

    with venue.open_topic() as topic:
        topic.codec = _Garbling(topic.codec)
        producer = topic.producer(on_receipt=note)
    record("ready", worker=name)
    for order in orders:
        for event in order.events:
            value = GARBAGE if event.id in order.garbled else event.value
            key = event.id if order.wrong_key else event.key
            record(
                "send",
                id=event.id,
                key=event.key,
                digest=digest([key, value]),
                label=event.label,
                subject=event.subject,
            )
            while True:
                with suppress(SendError):  # about earlier events, whose outcomes are recorded already
                    producer.send(value, key=key, id=event.id)
                    break
        with suppress(SendError):
            producer.flush()
        record("sent", worker=name)
