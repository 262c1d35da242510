"""What the RabbitMQ lanes share: names, an exchange for each shard, and dead letters in a stream."""

import itertools
import json
import random
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from confluent_kafka import murmur2
from pika import BasicProperties

from brokerlab.consumers.contract import DeadLetterWriter, Member
from brokerlab.consumers.dead_letters import DeadLetter, LetterWriter
from brokerlab.consumers.rabbitmq.claims import Claims
from brokerlab.consumers.rabbitmq.letters import amqp_letter, read_amqp_letter
from brokerlab.errors import InputError
from brokerlab.lanes.contract import LETTER_LIMITS, Lane, Setup
from brokerlab.lanes.rabbitmq.admin import RabbitAdmin
from brokerlab.producers.contract import Limits, Sender, SendError, send_in_key_order
from brokerlab.producers.rabbitmq import RabbitSender
from brokerlab.transport import streams
from brokerlab.transport.addresses import AmqpAddress
from brokerlab.transport.amqp_messages import PERSISTENT, record_of
from brokerlab.transport.record import Record

STREAM = {"x-queue-type": "stream"}
QUORUM = {"x-queue-type": "quorum", "x-consumer-timeout": 24 * 3600 * 1000}
"""The default timeout of 30 minutes covers the wait behind all prefetched events, not one handler."""
SINGLE_ACTIVE = {"x-single-active-consumer": True}


class RabbitLane(Lane):
    kind: ClassVar[str]
    sharded: ClassVar[bool] = False

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.address = AmqpAddress.parse(setup.address, setup.client_settings)
        self.admin = RabbitAdmin(self.address)

    def name(self, *parts: str | int) -> str:
        """No topic or group holds a colon or is empty, so names never meet."""
        return ":".join(map(str, (self.topic, self.kind, *parts)))

    def exchange(self, shard: int) -> str:
        return self.name("", shard) if self.sharded else self.name()

    @abstractmethod
    def store(self, group: str, shard: int) -> str:
        """The queue or stream that holds the group's events of that shard."""

    @abstractmethod
    def _create_shard(self, shard: int) -> None: ...

    @abstractmethod
    def _redrive_queue(self, group: str, shard: int) -> str: ...

    @abstractmethod
    def _queues(self, groups: Sequence[str], shards: int) -> Iterable[str]:
        """Every queue and stream of the topic and those groups, dead letters and rolls aside."""

    def shard_count(self) -> int:
        present = (self.admin.find("exchange", self.exchange(shard)) for shard in itertools.count())
        return sum(1 for _ in itertools.takewhile(bool, itertools.islice(present, None if self.sharded else 1)))

    def create(self, shards: int) -> int:
        if existing := self.shard_count():
            return existing
        with self.admin.exclusive(self.name("", "lock")):
            if not self.shard_count():
                for shard in reversed(range(shards if self.sharded else 1)):  # shard 0 last: it marks the end
                    self._create_shard(shard)
        return self.shard_count()

    def grow(self, shards: int) -> None:
        for shard in range(self.shard_count(), shards if self.sharded else 1):
            self._create_shard(shard)

    def _create_dead_letters(self, group: str) -> None:
        self.admin.ensure_exchange(self.name(group, "dlq"))
        self.admin.ensure_queue(self.name(group, "dlq"), STREAM, self.name(group, "dlq"))

    def _create_roll(self, group: str) -> None:
        self.admin.ensure_queue(self.name(group, "members"), QUORUM)

    def _claims(self, group: str, shards: int, member: Member | None) -> Claims:
        return Claims(self.name(group), self.name(group, "members"), shards, member)

    def _members(self, group: str) -> int:
        """On a sharded lane, those that stand by included."""
        return int(self.admin.call("queue_declare", self.name(group, "members"), passive=True).consumer_count)

    def sender(self, limits: Limits) -> Sender:
        exchanges = [self.exchange(shard) for shard in range(self.shard_count())]
        shards = len(exchanges)
        turns = itertools.count(random.randrange(shards))

        def route(record: Record) -> tuple[str, str, int]:
            if shards == 1:
                return exchanges[0], "", 0
            shard = next(turns) % shards if record.key is None else murmur2(record.key, shards)
            return exchanges[shard], "", shard

        return RabbitSender(self.address, route, limits, ordered=self.sharded)

    def letter_writer(self, group: str) -> DeadLetterWriter:
        way = (self.name(group, "dlq"), "", 0)
        connect = partial(RabbitSender, self.address, lambda _: way, LETTER_LIMITS, ordered=False)
        return LetterWriter(connect, partial(amqp_letter, topic=self.topic, group=group))

    def has_group(self, group: str) -> bool:
        return bool(self.admin.find("queue", self.name(group, "dlq")))

    def letters_mark(self, group: str) -> object:
        names = [self.name(group, part) for part in ("dlq", "redriven")]
        return streams.end_offsets(self.admin.connection, [each for each in names if self.admin.find("queue", each)])

    def dead_letters(self, group: str) -> Iterator[DeadLetter]:
        if not self.has_group(group):
            raise InputError(f"the topic {self.topic} has no group {group} on this lane")
        redriven = {
            mark for _, _, body in self._read_all(self.name(group, "redriven")) for mark in json.loads(body)["letters"]
        }
        for offset, properties, body in self._read_all(self.name(group, "dlq")):
            letter = read_amqp_letter(str(offset), record_of(properties, body), self.topic, group)
            if _mark(letter) not in redriven:
                yield letter

    def _read_all(self, stream: str) -> Iterator[tuple[int, Any, bytes]]:
        if self.admin.find("queue", stream):
            (end,) = streams.end_offsets(self.admin.connection, [stream])
            yield from streams.read(self.admin.connection, stream, 0, end)

    def redrive_lock(self, group: str) -> AbstractContextManager[object]:
        return self.admin.exclusive(self.name(group, "lock"))

    def group_sender(self, group: str) -> Sender:
        shards = self.shard_count()

        def route(record: Record) -> tuple[str, str, int]:
            shard = (record.shard or 0) % shards if record.key is None else murmur2(record.key, shards)
            return "", self._redrive_queue(group, shard), shard

        return RabbitSender(self.address, route, LETTER_LIMITS, ordered=True)

    def redrive(self, group: str, batches: Iterable[Sequence[DeadLetter]]) -> None:
        ledger = self.name(group, "redriven")
        with closing(self.group_sender(group)) as sender, self.admin.connection.channel() as channel:
            for letters in batches:
                self.admin.ensure_queue(ledger, STREAM)
                receipts = send_in_key_order(
                    sender, [replace(each.record, shard=each.origin.shard) for each in letters]
                )
                sent = [_mark(letters[index]) for index, each in receipts.items() if each.outcome == "confirmed"]
                entry = json.dumps({"format": 1, "letters": sent}).encode()
                channel.publish("", ledger, entry, BasicProperties(delivery_mode=PERSISTENT))
                if len(sent) < len(letters):
                    raise SendError([each for each in receipts.values() if each.outcome != "confirmed"])

    def delete(self, groups: Iterable[str]) -> None:
        groups, shards = list(groups), self.shard_count()
        others = [self.name(group, part) for group in groups for part in ("dlq", "redriven", "members")]
        for queue in (*self._queues(groups, shards), *others):
            self.admin.call("queue_delete", queue)
        own = [
            name
            for group in groups
            for name in (self.name(group), self.name(group, "dlq"), self.name(group, "reports"))
        ]
        for exchange in (*own, *map(self.exchange, range(shards))):
            self.admin.call("exchange_delete", exchange)

    def broker_version(self) -> str:
        return self.admin.connection.version

    def close(self) -> None:
        self.admin.close()


def _mark(letter: DeadLetter) -> str:
    """An offset alone would be used again if the dead-letter stream were made anew."""
    return f"{letter.position}:{letter.id}"
