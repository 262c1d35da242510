"""A member of a Kafka consumer group, under the classic or the KIP-848 protocol."""

import logging
import threading
import time
from collections import deque
from dataclasses import dataclass, field

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from brokerlab.consumers.contract import Delivery, Release, Settlement
from brokerlab.consumers.progress import Progress
from brokerlab.transport.addresses import KafkaAddress
from brokerlab.transport.kafka import DENIED, REQUEST_SECONDS, identify, open_client, translate

Feed = tuple[str | None, int | None]

COMMIT_SECONDS = 0.1
_QUEUE = 500
_PAUSE_AFTER_SECONDS = 0.2
_GATHER_SECONDS = 0.02

log = logging.getLogger("brokerlab")


def delivery_of(message: Message, topic: str) -> Delivery:
    identity, headers = identify(message)
    source, shard = message.topic(), message.partition()
    offset = message.offset() if source == topic else None
    return Delivery(identity, message.key(), message.value(), headers, shard, None, offset, (source, shard), message)


@dataclass
class _Partition:
    progress: Progress
    committed: tuple[int, str] | None
    fetched: deque[Message] = field(default_factory=deque)
    """Taken from the client, and waiting for room in the prefetch."""
    full_since: float | None = None
    paused: bool = False
    at_end: bool = False


class KafkaSource:
    """Reads `topic` and the group's `redrive` topic. Range assignment gives their like partitions one owner."""

    can_requeue = False

    def __init__(
        self, address: KafkaAddress, topic: str, redrive: str, group_id: str, prefetch: int, *, automatic: bool
    ) -> None:
        self._address, self._topic, self._redrive, self._prefetch = address, topic, redrive, prefetch
        self._group_id, self._automatic = group_id, automatic
        self._partitions: dict[Feed, _Partition] = {}
        self._settled = threading.Event()
        self._committed_at = 0.0
        self._joined_at: float | None = None
        self._client: Consumer | None = None

    def open(self, release: Release) -> None:
        self._release = release
        defaults = {
            "auto.offset.reset": "earliest",
            "queued.max.messages.kbytes": 8192,
            "queued.min.messages": 20_000,
            "fetch.queue.backoff.ms": 10,
            "fetch.wait.max.ms": 100,
            "topic.metadata.refresh.interval.ms": 30_000,  # how soon added partitions are noticed
            "group.remote.assignor": "range",
        }
        if self._address.settings.get("group.protocol") != "consumer":
            del defaults["group.remote.assignor"]
            defaults |= {
                "partition.assignment.strategy": "range",
                "session.timeout.ms": 10_000,
                "heartbeat.interval.ms": 500,
            }
        fixed = {
            "group.id": self._group_id,
            "enable.auto.commit": self._automatic,
            "enable.auto.offset.store": self._automatic,
            "enable.partition.eof": True,
        }
        self._client = open_client(Consumer, self._address, defaults, fixed)
        self._client.subscribe([self._topic, self._redrive], self._on_assign, self._on_revoke, self._on_lost)

    def poll(self, timeout: float) -> list[Delivery]:
        assert self._client
        self._settled.clear()
        ready = any(each.fetched and len(each.progress) < self._prefetch for each in self._partitions.values())
        if room := self._regulate(self._client):
            if any(partition.fetched for partition in self._partitions.values()):
                timeout = min(timeout, 0.002)  # the client cannot be woken when a settlement makes room
            poll = self._client.poll
            message = poll(0 if ready else timeout)
            until = time.monotonic() + _GATHER_SECONDS
            while message is not None:
                self._take(message)
                room -= 1
                message = poll(0) if room and time.monotonic() < until else None
        elif not ready:
            self._settled.wait(timeout)
        return self._hand_out()

    def settle(self, delivery: Delivery, settlement: Settlement) -> None:
        message = delivery.token
        self._partitions[message.topic(), message.partition()].progress.settle(message.offset())

    def commit(self, *, wait: bool) -> None:
        if self._automatic or not self._client or (not wait and time.monotonic() - self._committed_at < COMMIT_SECONDS):
            return
        due = {
            feed: checkpoint
            for feed, partition in self._partitions.items()
            if (checkpoint := partition.progress.checkpoint()) and checkpoint != partition.committed
        }
        if not due:
            return
        offsets = [TopicPartition(str(t), p or 0, offset, note) for (t, p), (offset, note) in due.items()]
        try:
            for result in self._client.commit(offsets=offsets, asynchronous=False):
                if result.error:
                    raise KafkaException(result.error)
                feed = (result.topic, result.partition)
                self._partitions[feed].committed = due[feed]
        except KafkaException as failure:
            error = translate(self._address, "commit", failure.args[0])
            if failure.args[0].code() in DENIED:
                raise error from None
            log.log(logging.WARNING if wait else logging.INFO, "%s; events may repeat", error)
        self._committed_at = time.monotonic()

    def shards(self) -> frozenset[int]:
        return frozenset(shard or 0 for topic, shard in self._partitions if topic == self._topic)

    def caught_up(self) -> bool:
        if self._joined_at is None:
            return False
        if not self._partitions:  # KIP-848 starts a member with nothing, and hands partitions over later
            return time.monotonic() - self._joined_at > REQUEST_SECONDS
        return all(partition.at_end and not partition.fetched for partition in self._partitions.values())

    def wake(self) -> None:
        if not self._settled.is_set():
            self._settled.set()

    def close(self) -> None:
        if self._client:
            try:
                self.commit(wait=True)
            finally:
                self._partitions.clear()
                self._client.close()

    def _take(self, message: Message) -> None:
        error = message.error()
        if error is None or error.code() == KafkaError._PARTITION_EOF:
            if (partition := self._partitions.get((message.topic(), message.partition()))) is not None:
                partition.fetched.append(message)
                partition.at_end = error is not None
        elif error.fatal() or error.code() in DENIED or error.code() == KafkaError.INCONSISTENT_GROUP_PROTOCOL:
            raise translate(self._address, f"read {self._topic}", error)
        else:
            log.warning("%s: %s", self._address, error.str())

    def _hand_out(self) -> list[Delivery]:
        deliveries = []
        for partition in self._partitions.values():
            fetched, progress = partition.fetched, partition.progress
            room = self._prefetch - len(progress)
            while fetched and room > 0:
                message = fetched.popleft()
                if message.error():
                    progress.reach(message.offset() or 0)
                elif progress.deliver(message.offset() or 0):
                    deliveries.append(delivery_of(message, self._topic))
                    room -= 1
        return deliveries

    def _regulate(self, client: Consumer) -> int:
        """How many more may be fetched. A partition whose queue stays full is paused, so that the others flow.

        Pausing throws away what the client has read ahead, so a partition first gets a moment to drain.
        """
        room, now = _QUEUE, time.monotonic()
        for (topic, shard), partition in self._partitions.items():
            queued = len(partition.fetched)
            if queued <= _QUEUE // 2:
                if partition.paused:
                    client.resume([TopicPartition(str(topic), shard or 0)])
                partition.full_since, partition.paused = None, False
            elif partition.full_since is None:
                partition.full_since = now if queued >= _QUEUE else None
            elif not partition.paused and now - partition.full_since > _PAUSE_AFTER_SECONDS:
                client.pause([TopicPartition(str(topic), shard or 0)])
                partition.paused = True
            if not partition.paused:
                room = min(room, 0 if partition.full_since else _QUEUE - queued)
        return room

    def _on_assign(self, client: Consumer, assigned: list[TopicPartition]) -> None:
        try:
            stored = client.committed(assigned, REQUEST_SECONDS) if assigned else []
        except KafkaException as error:
            log.warning("%s; events may repeat", translate(self._address, "read commits", error.args[0]))
            stored = assigned
        for each in stored:
            committed = (each.offset, each.metadata or "") if each.offset >= 0 else None
            self._partitions[each.topic, each.partition] = _Partition(Progress(*committed or ()), committed)
        self._joined_at = time.monotonic()

    def _on_revoke(self, client: Consumer, revoked: list[TopicPartition], *, lost: bool = False) -> None:
        feeds = {(each.topic, each.partition) for each in revoked} & self._partitions.keys()
        self._release(feeds)
        if not lost:
            self.commit(wait=True)
        for topic, shard in feeds:
            if self._partitions.pop((topic, shard)).paused:  # a pause would outlast the assignment
                client.resume([TopicPartition(str(topic), shard or 0)])
        self._joined_at = time.monotonic()

    def _on_lost(self, client: Consumer, lost: list[TopicPartition]) -> None:
        self._on_revoke(client, lost, lost=True)
