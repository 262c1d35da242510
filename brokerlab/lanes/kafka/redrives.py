"""Lets one redrive of a group run at a time, and remembers how far the group has handled its redriven events."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any

from confluent_kafka import Consumer, KafkaError

from brokerlab.errors import BrokerError
from brokerlab.lanes.kafka.admin import KafkaAdmin
from brokerlab.producers.contract import Limits, Receipt, Sender
from brokerlab.producers.kafka import KafkaSender
from brokerlab.transport.addresses import KafkaAddress
from brokerlab.transport.kafka import DENIED, Denied, open_client, translate, without_membership
from brokerlab.transport.record import Record, text

LOCK_WAIT_SECONDS = 30.0
_LOCK_SETTINGS = {
    "session.timeout.ms": 6000,  # how long a killed holder keeps it: the least that a broker allows by default
    "heartbeat.interval.ms": 500,
    "max.poll.interval.ms": 86_400_000,
    "partition.assignment.strategy": "range",
    "enable.auto.commit": False,
}

log = logging.getLogger("brokerlab")


@contextmanager
def group_lock(address: KafkaAddress, lock_id: str, topic: str) -> Iterator[None]:
    """Held by the member of the consumer group `lock_id` that is assigned the topic's partition 0.

    The holder stops polling, while its client goes on sending heartbeats. The rebalance that a newcomer starts
    therefore cannot end until the holder leaves or dies.
    """
    owned: set[int] = set()

    def assigned(_: Any, partitions: list[Any]) -> None:
        owned.update(each.partition for each in partitions)

    def revoked(*_: Any) -> None:
        owned.clear()

    defaults = {"auto.offset.reset": "latest", "queued.min.messages": 1, "fetch.wait.max.ms": 100}
    fixed = {"group.id": lock_id, **_LOCK_SETTINGS}
    with closing(open_client(Consumer, without_membership(address), defaults, fixed)) as client:
        client.subscribe([topic], assigned, revoked)
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        while 0 not in owned:
            if time.monotonic() > deadline:
                raise BrokerError(f"{address}: another redrive of this group is running: try again when it has ended")
            if (message := client.poll(0.02)) is None or (error := message.error()) is None:
                continue
            if error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED:
                log.warning("this account may not read the group %s, so nothing keeps two redrives apart", lock_id)
                break
            if error.code() in DENIED or error.code() == KafkaError.INVALID_SESSION_TIMEOUT:
                raise translate(address, "take the redrive's lock", error)
        yield


def read_progress(admin: KafkaAdmin, topic: str, group_id: str, redrive_id: str | None) -> dict[int, int]:
    """By partition of the redrive topic, the first offset that is not known to be handled."""
    progress = {}
    with suppress(Denied):
        for message in admin.read(topic, group_id):
            words, key = text(message.value()).split(), text(message.key())
            if words[:2] == ["1", redrive_id] and len(words) == 3 and (key + words[2]).isdecimal():
                progress[int(key)] = int(words[2])
    return progress


class ProgressWriter:
    """Copies a group's positions in its redrive topic to a compacted topic, where they do not expire.

    A record's key is the partition. Its value is the format's version, the redrive topic's id and the offset.
    """

    def __init__(self, address: KafkaAddress, topic: str, redrive_id: str | None, starts: Mapping[int, int]) -> None:
        self._address, self._topic, self._redrive_id, self._starts = address, topic, redrive_id, starts
        self._recorded: dict[int, int] = {}
        self._sender: Sender | None = None
        self._warned = False

    def start_of(self, partition: int) -> int | None:
        return self._starts.get(partition)

    def record(self, partition: int, offset: int) -> None:
        """It does not wait. Most groups never redrive, so offset 0 is not worth a connection."""
        if offset != self._recorded.get(partition, 0):
            self.write(partition, offset)

    def write(self, partition: int, offset: int) -> None:
        self._sender = self._sender or KafkaSender(self._address, self._topic, Limits(timeout=5))
        record = Record(None, str(partition).encode(), f"1 {self._redrive_id} {offset}".encode(), shard=0)
        if self._sender.offer(record, self._on_receipt):
            self._recorded[partition] = offset

    def close(self) -> None:
        if self._sender:
            with closing(self._sender):
                self._sender.flush()

    def _on_receipt(self, receipt: Receipt) -> None:
        if receipt.outcome != "confirmed" and not self._warned:
            self._warned = True
            log.warning("cannot record which redriven events are handled: %s", receipt.reason)
