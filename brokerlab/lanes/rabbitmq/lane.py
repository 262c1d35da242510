"""What the RabbitMQ lanes share: names, an exchange for each shard, and dead letters in a stream."""

import itertools
import logging
import random
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from confluent_kafka import murmur2
from pika import BasicProperties

from brokerlab.consumers.contract import DeadLetterWriter, Member
from brokerlab.consumers.dead_letters import DeadLetter, LetterWriter
from brokerlab.consumers.rabbitmq.claims import Claims
from brokerlab.consumers.rabbitmq.letters import amqp_letter
from brokerlab.errors import BrokerError, InputError
from brokerlab.lanes.contract import LETTER_LIMITS, Lane, Setup
from brokerlab.lanes.rabbitmq.admin import RabbitAdmin, if_permitted
from brokerlab.lanes.rabbitmq.arguments import differences
from brokerlab.lanes.rabbitmq.letters import LetterReader, ledger_entry
from brokerlab.producers.contract import Limits, Sender, SendError, send_in_key_order
from brokerlab.producers.rabbitmq import RabbitSender
from brokerlab.transport.addresses import AmqpAddress
from brokerlab.transport.amqp import send_and_forget
from brokerlab.transport.amqp_messages import PERSISTENT
from brokerlab.transport.record import Record

STREAM = {"x-queue-type": "stream"}
QUORUM = {"x-queue-type": "quorum", "x-consumer-timeout": 24 * 3600 * 1000, "x-consumer-disconnected-timeout": 100}
"""The default consumer timeout of 30 minutes covers the wait behind all prefetched events, not one handler.

From RabbitMQ 4.3 a queue keeps the events of a lost node's consumers for the second timeout, a minute by default.
"""
SINGLE_ACTIVE = {"x-single-active-consumer": True}
SAFE_DEAD_LETTERING = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}

log = logging.getLogger("brokerlab")


class RabbitLane(Lane):
    kind: ClassVar[str]
    sharded: ClassVar[bool] = False
    has_quorum_queues: ClassVar[bool] = True
    lowest_priority: ClassVar[int] = 0

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.address = AmqpAddress.parse(setup.address, setup.client_settings)
        self.admin = RabbitAdmin(self.address)
        self._compared: set[str] = set()
        self._differences: set[str] = set()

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

    def _ensure_store(self, name: str, defaults: Mapping[str, Any]) -> bool:
        """Ensure a queue or stream that `queue_arguments` apply to. If it exists with others, say which."""
        arguments, asked = self.setup.storage_over(defaults), self.setup.storage
        new = self.admin.ensure_queue(name, arguments)
        if asked and not new and name not in self._compared:
            found = differences(self.admin, name, arguments)
            told = ", ".join(f"{each} is {found[each]} and not {asked[each]!r}" for each in asked if each in found)
            if told and told not in self._differences:
                self._differences.add(told)
                log.warning("%s exists and keeps its arguments, whatever queue_arguments say: %s", name, told)
        self._compared.add(name)
        return new

    def _create_common(self, group: str) -> bool:
        """Create what a group has on every lane, and on a sharded lane its roll. True if any of it was missing."""
        letters, ledger = self.name(group, "dlq"), self.name(group, "redriven")
        self.admin.ensure_exchange(letters)
        new = self.admin.ensure_queue(letters, STREAM)
        self.admin.bind(letters, letters, new=new)
        with if_permitted():  # made now for an account that may redrive and not configure
            if self.admin.ensure_queue(ledger, STREAM):  # the first entry spares readers the wait on an empty stream
                send_and_forget(self.address, self.admin.connection.node, "", ledger, ledger_entry([]))
        return (self.sharded and self.admin.ensure_queue(self.name(group, "members"), QUORUM)) or new

    def _save_queues(self, group: str, *, changed: bool) -> None:
        """Return once the group's queues would survive SIGKILL of their node, whichever process made them.

        The exchange for reports is made after that, so it tells later callers that there is nothing to do.
        """
        reports = self.name(group, "reports")
        if changed or not self.admin.find("exchange", reports):
            if self.has_quorum_queues:
                self.admin.save_quorum_queues(self.name("", "scratch"))
            self.admin.save_streams()
            with if_permitted():
                self.admin.ensure_exchange(reports)

    def _repair(self, group: str, shards: int) -> None:
        """Make again what was deleted under a consumer of that many shards, unless it was the topic itself."""
        if (found := self.shard_count()) != shards:
            change = f"now has {found} shards, not {shards}" if found else "was deleted"
            raise BrokerError(f"the topic {self.topic} {change}, while the group {group} was reading it")
        missing = [name for name in self._queues([group], shards) if not self.admin.find("queue", name)]
        self.create(shards)
        self.create_group(group, "start")
        if missing:
            log.warning(
                "made %s again after a deletion: what it held, or was sent to it meanwhile, is lost", ", ".join(missing)
            )

    def _claims(self, group: str, shards: int, member: Member | None) -> Claims:
        return Claims(self.address, self.name(group), self.name(group, "members"), shards, member)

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

        return RabbitSender(self.address, route, limits, ordered=self.sharded, lowest_priority=self.lowest_priority)

    def letter_writer(self, group: str) -> DeadLetterWriter:
        way = (self.name(group, "dlq"), "", 0)
        connect = partial(RabbitSender, self.address, lambda _: way, LETTER_LIMITS, ordered=False)
        return LetterWriter(connect, partial(amqp_letter, topic=self.topic, group=group))

    def has_group(self, group: str) -> bool:
        return bool(self.admin.find("queue", self.name(group, "dlq")))

    def _letter_reader(self, group: str) -> LetterReader:
        return LetterReader(self.admin, self.name(group, "dlq"), self.name(group, "redriven"), self.topic, group)

    def letter_counter(self, group: str) -> Callable[[], Counter[int]]:
        return self._letter_reader(group).count

    def dead_letters(self, group: str) -> Iterator[DeadLetter]:
        if not self.has_group(group):
            raise InputError(f"the topic {self.topic} has no group {group} on this lane")
        yield from self._letter_reader(group).new_letters()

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
                sent = [letters[index] for index, each in receipts.items() if each.outcome == "confirmed"]
                channel.publish("", ledger, ledger_entry(sent), BasicProperties(delivery_mode=PERSISTENT))
                if len(sent) < len(letters):
                    raise SendError([each for each in receipts.values() if each.outcome != "confirmed"])

    def delete(self, groups: Iterable[str]) -> None:
        groups, shards = list(groups), self.shard_count()
        for shard in range(shards):  # first, so that no consumer takes the rest for a mishap and makes it again
            self.admin.call("exchange_delete", self.exchange(shard))
        others = [self.name(group, part) for group in groups for part in ("dlq", "redriven", "members")]
        for queue in (*self._queues(groups, shards), *others):
            self.admin.call("queue_delete", queue)
        own = [
            name
            for group in groups
            for name in (self.name(group), self.name(group, "dlq"), self.name(group, "reports"))
        ]
        for exchange in own:
            self.admin.call("exchange_delete", exchange)

    def broker_version(self) -> str:
        return self.admin.connection.version

    def close(self) -> None:
        self.admin.close()
