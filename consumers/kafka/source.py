"""A member of a Kafka consumer group, under the classic or the KIP-848 protocol."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Message, TopicPartition

from brokerlab.consumers.contract import Delivery, Settlement, SourceListener, by_feed
from brokerlab.consumers.core.offsets import OffsetTracker
from brokerlab.errors import BrokerError
from brokerlab.transport.addresses import KafkaAddress
from brokerlab.transport.kafka import DENIED, ID_HEADER, REQUEST_SECONDS, identify, open_client, translate

Feed = tuple[str | None, int | None]

COMMIT_SECONDS = 0.1
_QUEUE = 1000
_PAUSE_AFTER_SECONDS = 0.2

log = logging.getLogger("brokerlab")


def delivery_of(message: Message, topic: str) -> Delivery:
    identity, headers = identify(message)
    source, shard = message.topic(), message.partition()
    offset = message.offset() if source == topic else None
    return Delivery(identity, message.key(), message.value(), headers, shard, None, offset, (source, shard), message)


def _deliveries(messages: Sequence[Any], offsets: Sequence[int], feed: Feed, topic: str) -> list[Delivery]:
    """The same as `delivery_of`, and quicker for the usual event, whose one header is its id."""
    if feed[0] != topic:
        return [delivery_of(message, topic) for message in messages]
    deliveries, shard = [], feed[1]
    for message, offset in zip(messages, offsets, strict=True):
        try:
            ((name, identity),) = message.headers()
            if name == ID_HEADER and (identity := identity.decode()):
                message.set_headers(None)  # two objects fewer for the garbage collector to visit
                key, body = message.key(), message.value()
                deliveries.append(Delivery(identity, key, body, (), shard, None, offset, feed, message))
                continue
        except (AttributeError, TypeError, ValueError, SystemError):
            pass
        deliveries.append(delivery_of(message, topic))
    return deliveries


@dataclass
class _Partition:
    progress: OffsetTracker
    committed: tuple[int, str] | None
    """What the broker is known to hold."""
    sent: tuple[int, str] | None
    fetched: list[Message] = field(default_factory=list)
    """Taken from the client, and waiting for room in the prefetch."""
    full_since: float | None = None
    paused: bool = False
    end: int | None = None
    """Where the log ends, if nothing has come since the client said so."""


class KafkaSource:
    """Reads `topic` and the group's `redrive` topic. Range assignment gives their like partitions one owner."""

    can_requeue = False
    max_hold_seconds: float | None = None

    def __init__(
        self, address: KafkaAddress, topic: str, redrive: str, group_id: str, prefetch: int, *, automatic: bool
    ) -> None:
        self._address, self._topic, self._redrive, self._prefetch = address, topic, redrive, prefetch
        self._group_id, self._automatic = group_id, automatic
        self._partitions: dict[Feed, _Partition] = {}
        self._gained: set[Feed] = set()
        self._settled = threading.Event()
        self._commit_at, self._sending = 0.0, False
        self._denied: BrokerError | None = None
        self._joined_at: float | None = None
        self._client: Consumer | None = None

    def set_holding(self, since: float | None) -> None:
        self._holding_since = since

    def open(self, listener: SourceListener) -> None:
        self._listener = listener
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
            "on_commit": self._on_commit,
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
            self._gained.clear()
            messages = self._client.consume(room, 0)
            if not messages and not ready and (message := self._client.poll(timeout)) is not None:
                messages = [message]
                self._gained.clear()  # a single poll ends before any later rebalance
            self._take(self._client, messages)
        elif not ready:
            self._settled.wait(timeout)
        return self._hand_out()

    def settle(self, deliveries: Sequence[Delivery], settlement: Settlement) -> None:
        for feed, run in by_feed(deliveries):
            offsets: Any = map(Message.offset, map(attrgetter("token"), run))
            self._partitions[feed].progress.settle(offsets)

    def commit(self, *, wait: bool) -> None:
        if self._automatic or not self._client or (not wait and (self._sending or time.monotonic() < self._commit_at)):
            return
        self._commit_at = time.monotonic() + COMMIT_SECONDS
        due = {
            feed: checkpoint
            for feed, partition in self._partitions.items()
            if (checkpoint := partition.progress.checkpoint())
            and checkpoint != (partition.committed if wait else partition.sent)
        }
        offsets = [TopicPartition(str(t), p or 0, offset, note) for (t, p), (offset, note) in due.items()]
        for feed, checkpoint in due.items():
            self._partitions[feed].sent, self._partitions[feed].committed = checkpoint, None
        try:
            if due and wait:
                if self._judge_commit(None, self._client.commit(offsets=offsets, asynchronous=False), logging.WARNING):
                    for feed, checkpoint in due.items():
                        self._partitions[feed].committed = checkpoint
            elif due:
                self._client.commit(offsets=offsets, asynchronous=True)
                self._sending = True
        except KafkaException as failure:
            self._judge_commit(failure.args[0], [], logging.WARNING if wait else logging.INFO)
        if self._denied:
            raise self._denied

    def _on_commit(self, error: KafkaError | None, results: list[TopicPartition]) -> None:
        self._sending = False
        if not self._automatic:
            self._judge_commit(error, results, logging.INFO)

    def _judge_commit(self, error: KafkaError | None, results: list[TopicPartition], level: int) -> bool:
        cause = error or next((each.error for each in results if each.error), None)
        if cause is None:
            return True
        for partition in self._partitions.values():
            partition.sent = None
        if cause.code() in DENIED:
            self._denied = translate(self._address, "commit", cause)
        else:
            log.log(level, "%s; events may repeat", translate(self._address, "commit", cause))
        return False

    def shards(self) -> frozenset[int]:
        return frozenset(shard or 0 for topic, shard in self._partitions if topic == self._topic)

    def caught_up(self) -> bool:
        if self._joined_at is None:
            return False
        if not self._partitions:  # KIP-848 starts a member with nothing, and hands partitions over later
            return time.monotonic() - self._joined_at > REQUEST_SECONDS
        return all(partition.end is not None and not partition.fetched for partition in self._partitions.values())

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

    def _take(self, client: Consumer, messages: list[Message]) -> None:
        errors = map(id, map(Message.error, messages))  # the client's errors cannot be compared with None
        kinds = zip(map(Message.topic, messages), map(Message.partition, messages), errors, strict=True)
        start, doubtful = 0, set()
        for (topic, shard, _), alike in groupby(kinds):
            run = messages[start : (start := start + len(list(alike)))]
            partition, error = self._partitions.get((topic, shard)), run[0].error()
            if error is not None and error.code() != KafkaError._PARTITION_EOF:
                self._report(error)
            elif (topic, shard) in self._gained:
                doubtful.add((topic, shard))
            elif partition is not None and error is not None:
                partition.end = run[-1].offset()
            elif partition is not None:
                partition.fetched += run
                partition.end = None
        for topic, shard in doubtful & self._partitions.keys():
            # The batch spans a rebalance, so these may have been read before it. They are read again.
            committed = self._partitions[topic, shard].committed
            with suppress(KafkaException):  # its fetching has not begun
                client.seek(TopicPartition(str(topic), shard or 0, committed[0] if committed else OFFSET_BEGINNING))

    def _report(self, error: KafkaError) -> None:
        if error.fatal() or error.code() in DENIED or error.code() == KafkaError.INCONSISTENT_GROUP_PROTOCOL:
            raise translate(self._address, f"read {self._topic}", error)
        log.warning("%s: %s", self._address, error.str())

    def _hand_out(self) -> list[Delivery]:
        deliveries = []
        for feed, partition in self._partitions.items():
            fetched, progress = partition.fetched, partition.progress
            while fetched and (room := self._prefetch - len(progress)) > 0:
                messages = fetched[:room]
                del fetched[:room]
                offsets: list[Any] = [*map(Message.offset, messages)]
                if progress.deliver_all(offsets):
                    deliveries += _deliveries(messages, offsets, feed, self._topic)
                else:
                    pairs = zip(messages, offsets, strict=True)
                    deliveries += [delivery_of(each, self._topic) for each, offset in pairs if progress.deliver(offset)]
            if not fetched and partition.end is not None:
                progress.reach(partition.end)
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
            self._partitions[each.topic, each.partition] = _Partition(
                OffsetTracker(*committed or ()), committed, committed
            )
            self._gained.add((each.topic, each.partition))
        self._joined_at = time.monotonic()

    def _on_revoke(self, client: Consumer, revoked: list[TopicPartition], *, lost: bool = False) -> None:
        feeds = {(each.topic, each.partition) for each in revoked} & self._partitions.keys()
        self._listener.release(feeds)
        if not lost:
            self.commit(wait=True)
        for topic, shard in feeds:
            if self._partitions.pop((topic, shard)).paused:  # a pause would outlast the assignment
                client.resume([TopicPartition(str(topic), shard or 0)])
        self._joined_at = time.monotonic()

    def _on_lost(self, client: Consumer, lost: list[TopicPartition]) -> None:
        self._on_revoke(client, lost, lost=True)
