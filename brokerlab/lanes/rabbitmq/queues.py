"""The lanes `rabbitmq-classic`, `rabbitmq-quorum` and `rabbitmq-keyed`: each group has queues of its own."""

import hashlib
import queue
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from pika import BasicProperties

from brokerlab.consumers.contract import CrashCounter, Delivery, Source
from brokerlab.consumers.rabbitmq.queues import AdaptivePrefetchSource, QueueSource
from brokerlab.errors import InputError, Unreachable
from brokerlab.lanes.contract import ShardView, SourceOptions
from brokerlab.lanes.rabbitmq.admin import RabbitAdmin
from brokerlab.lanes.rabbitmq.lane import QUORUM, SINGLE_ACTIVE, RabbitLane
from brokerlab.lanes.start import Start
from brokerlab.transport.amqp import REQUEST_SECONDS
from brokerlab.transport.amqp_messages import PERSISTENT, record_of
from brokerlab.transport.record import Record

KEYED_PREFETCH = 500
MAX_PREFETCH = 2**16 - 1


class ClassicLane(RabbitLane):
    kind = "classic"

    def queue(self, group: str, shard: int) -> str:
        return self.name(group, shard) if self.sharded else self.name(group)

    def _arguments(self, group: str) -> dict[str, Any]:
        return {"x-queue-type": "classic", "x-dead-letter-exchange": self.name(group, "dlq")}

    def _create_shard(self, shard: int) -> None:
        self.admin.ensure_exchange(self.exchange(shard))

    def store(self, group: str, shard: int) -> str:
        return self.queue(group, shard)

    def _redrive_queue(self, group: str, shard: int) -> str:
        return self.queue(group, shard)

    def _queues(self, groups: Sequence[str], shards: int) -> Iterable[str]:
        return (self.queue(group, shard) for group in groups for shard in range(shards))

    def create_group(self, group: str, start: Start) -> bool:
        self._create_dead_letters(group)
        arguments = self.setup.storage_over(self._arguments(group))
        shards = range(self.shard_count())
        made = [self.admin.ensure_queue(self.queue(group, n), arguments, self.exchange(n)) for n in shards]
        return all(made)

    def rewind(self, group: str, start: Start) -> None:
        raise InputError(f"rabbitmq-{self.kind} cannot be rewound: a queue does not keep what was acknowledged")

    def source(self, group: str, options: SourceOptions) -> Source:
        prefetch = options.prefetch or max(64, 4 * options.at_once)
        if not (options.prefetch or options.automatic or SINGLE_ACTIVE.keys() & self.setup.storage.keys()):
            return AdaptivePrefetchSource(self.address, self.queue(group, 0), min(prefetch, MAX_PREFETCH))
        return QueueSource(
            self.address, [self.queue(group, 0)], min(prefetch, MAX_PREFETCH), None, automatic=options.automatic
        )

    def backlog(self, group: str) -> int:
        """AMQP counts only the events that no consumer holds."""
        return sum(each.backlog or 0 for each in self.observe(group)[1])

    def observe(self, group: str) -> tuple[int, list[ShardView]]:
        found = [self.admin.call("queue_declare", n, passive=True) for n in self._queues([group], self.shard_count())]
        return max(e.consumer_count for e in found), [ShardView(e.message_count, e.consumer_count) for e in found]

    def drain(self, group: str) -> Iterator[Record]:
        for name in self._queues([group], self.shard_count()):
            if found := self.admin.find("queue", name):
                yield from drain_queue(self.admin, name, found.message_count)


class QuorumLane(ClassicLane):
    kind = "quorum"

    def _arguments(self, group: str) -> dict[str, Any]:
        """The delivery limit is only a backstop. A low one would take a crashing event's neighbours with it."""
        safe = {
            "x-dead-letter-strategy": "at-least-once",
            "x-overflow": "reject-publish",
            "x-delivery-limit": 1000,
        }
        return super()._arguments(group) | QUORUM | safe

    def crash_counter(self, group: str) -> CrashCounter:
        return _QueueCrashCounter(RabbitAdmin(self.address), self.name(group, "strikes"))


class KeyedLane(QuorumLane):
    kind = "keyed"
    sharded = True

    def _arguments(self, group: str) -> dict[str, Any]:
        return super()._arguments(group) | SINGLE_ACTIVE

    def create_group(self, group: str, start: Start) -> bool:
        self.admin.ensure_exchange(self.name(group))
        self._create_roll(group)
        return super().create_group(group, start)

    def observe(self, group: str) -> tuple[int, list[ShardView]]:
        views = [replace(each, consumers=min(1, each.consumers or 0)) for each in super().observe(group)[1]]
        return self._members(group), views

    def source(self, group: str, options: SourceOptions) -> Source:
        queues = list(self._queues([group], self.shard_count()))
        claims = self._claims(group, len(queues), options.member)
        return QueueSource(
            self.address,
            queues,
            min(options.prefetch or KEYED_PREFETCH, MAX_PREFETCH),
            claims,
            automatic=options.automatic,
        )


def drain_queue(admin: RabbitAdmin, name: str, count: int) -> Iterator[Record]:
    """A single-active queue refuses basic.get, so this subscribes."""
    if not count:
        return
    arrivals: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
    with admin.connection.channel() as channel:
        channel.call("basic_consume", name, lambda *message: arrivals.put(message[2:]), auto_ack=True)
        for _ in range(count):
            try:
                yield record_of(*arrivals.get(timeout=REQUEST_SECONDS))
            except queue.Empty:
                raise Unreachable(f"the queue {name} did not give up all of its {count} events") from None


class _QueueCrashCounter:
    """Keeps an event's count as the length of a short-lived queue named after it."""

    def __init__(self, admin: RabbitAdmin, prefix: str) -> None:
        self._admin, self._prefix = admin, prefix

    def _name(self, delivery: Delivery) -> str:
        digest = hashlib.blake2s(repr((delivery.id, delivery.key, delivery.body)).encode(), digest_size=8)
        return f"{self._prefix}:{digest.hexdigest()}"

    def add(self, delivery: Delivery) -> int:
        arguments = {"x-queue-type": "classic", "x-expires": 24 * 3600 * 1000}
        with self._admin.connection.channel() as channel:
            found = channel.call("queue_declare", self._name(delivery), durable=True, arguments=arguments)
            channel.publish("", self._name(delivery), b"", BasicProperties(delivery_mode=PERSISTENT))
        return int(found.message_count)

    def clear(self, delivery: Delivery) -> None:
        self._admin.call("queue_delete", self._name(delivery))

    def close(self) -> None:
        self._admin.close()
