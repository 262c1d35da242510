"""The `kafka` lane: partitions and a consumer group."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial
from math import ceil

from confluent_kafka.admin import OffsetSpec

from brokerlab.consumers.contract import DeadLetterWriter, Source
from brokerlab.consumers.dead_letters import OURS, DeadLetter, LetterWriter
from brokerlab.consumers.kafka.letters import kafka_letter, read_kafka_letter
from brokerlab.consumers.kafka.source import KafkaSource, delivery_of
from brokerlab.errors import InputError
from brokerlab.lanes.contract import LETTER_LIMITS, Lane, Setup, ShardView, SourceOptions
from brokerlab.lanes.kafka.admin import KafkaAdmin
from brokerlab.lanes.start import Start, check_offsets
from brokerlab.producers.contract import Limits, Sender, SendError, send_in_key_order
from brokerlab.producers.kafka import KafkaSender
from brokerlab.transport.addresses import KafkaAddress
from brokerlab.transport.record import Record, text

REDRIVEN_FROM = OURS + "redriven-from"
"""On a redriven event, its letter's position. The redrive topic is thus its own record of what was redriven."""

_KEPT = {
    "retention.ms": -1,
    "retention.bytes": -1,
    "cleanup.policy": "delete",
    "max.message.bytes": LETTER_LIMITS.size,
}


class KafkaLane(Lane):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.address = KafkaAddress.parse(setup.address, setup.client_settings)
        self._dead_topic = setup.topic + setup.dead_letter_suffix

    @cached_property
    def admin(self) -> KafkaAdmin:
        return KafkaAdmin(self.address)

    def group_id(self, group: str) -> str:
        return self.setup.group_prefix + group

    def redrive_topic(self, group: str) -> str:
        return f"{self.topic}.redrive.{group}"

    def shard_count(self) -> int:
        return self.admin.partitions(self.topic)

    def create(self, shards: int) -> int:
        return self.admin.ensure_topic(self.topic, shards, self.setup.storage_over({}))

    def grow(self, shards: int) -> None:
        self.admin.grow_topic(self.topic, shards)

    def create_group(self, group: str, start: Start) -> bool:
        shards = self.shard_count()
        self.admin.ensure_topic(self._dead_topic, shards, _KEPT)
        if self.admin.ensure_topic(self.redrive_topic(group), shards, _KEPT) < shards:
            self.admin.grow_topic(self.redrive_topic(group), shards)
        return self._place_if_new(group, start)

    def _place_if_new(self, group: str, start: Start) -> bool:
        group_id = self.group_id(group)
        if self.admin.committed(group_id, self.topic):
            return False
        offsets = {**self._resolve("start"), **self._resolve(start)}
        if self.admin.set_committed(group_id, self.topic, offsets):
            return True
        if self.admin.committed(group_id, self.topic):  # another member was quicker
            return False
        if start != "start":  # a member without commits begins at the start by itself
            raise InputError(f"the group {group_id} is running, so it cannot be placed: stop it first")
        return True

    def rewind(self, group: str, start: Start) -> None:
        if not self.admin.set_committed(self.group_id(group), self.topic, self._resolve(start)):
            raise InputError(f"the group {group} is running, so it cannot be rewound: stop it first")

    def _resolve(self, start: Start) -> Mapping[int, int]:
        firsts = self.admin.offsets(self.topic, OffsetSpec.earliest())
        if start == "start":
            return dict(enumerate(firsts))
        ends = self.admin.offsets(self.topic, OffsetSpec.latest())
        if isinstance(start, Mapping):
            check_offsets(start, firsts, ends)
            return start
        if isinstance(start, datetime):
            found = self.admin.offsets(self.topic, OffsetSpec.for_timestamp(max(0, ceil(start.timestamp() * 1000))))
            ends = [end if offset < 0 else offset for offset, end in zip(found, ends, strict=True)]
        return dict(enumerate(ends))

    def sender(self, limits: Limits) -> Sender:
        return KafkaSender(self.address, self.topic, limits)

    def source(self, group: str, options: SourceOptions) -> Source:
        prefetch = options.prefetch or max(1000, 4 * options.at_once)
        return KafkaSource(
            self.address,
            self.topic,
            self.redrive_topic(group),
            self.group_id(group),
            prefetch,
            automatic=options.automatic,
        )

    def letter_writer(self, group: str) -> DeadLetterWriter:
        connect = partial(KafkaSender, self.address, self._dead_topic, LETTER_LIMITS)
        return LetterWriter(connect, partial(kafka_letter, group_id=self.group_id(group)))

    def dead_letters(self, group: str) -> Iterator[DeadLetter]:
        group_id = self.group_id(group)
        redriven = {
            text(dict(delivery_of(message, "").headers).get(REDRIVEN_FROM))
            for message in self.admin.read(self.redrive_topic(group), group_id)
        }
        for message in self.admin.read(self._dead_topic, group_id):
            position = f"{message.partition()}:{message.offset()}"
            found = delivery_of(message, "")
            letter = read_kafka_letter(position, Record(found.id, found.key, found.body, found.headers))
            if letter.group in (None, group_id) and self._mark(letter) not in redriven:
                origin = letter.origin
                if found.id == f"{self._dead_topic}:{position}" and origin.offset is not None:
                    letter.record.id = f"{origin.topic}:{origin.shard}:{origin.offset}"
                yield replace(letter, group=group)

    def group_sender(self, group: str) -> Sender:
        return KafkaSender(self.address, self.redrive_topic(group), LETTER_LIMITS)

    def redrive(self, group: str, batches: Iterable[Sequence[DeadLetter]]) -> None:
        self.create_group(group, "start")
        shards = self.admin.partitions(self.redrive_topic(group))
        with closing(self.group_sender(group)) as sender:
            for letters in batches:
                records = [
                    replace(
                        each.record,
                        headers=[*each.record.headers, (REDRIVEN_FROM, self._mark(each))],
                        shard=None if each.origin.shard is None else each.origin.shard % shards,
                    )
                    for each in letters
                ]
                receipts = send_in_key_order(sender, records).values()
                if failed := [receipt for receipt in receipts if receipt.outcome != "confirmed"]:
                    raise SendError(failed)

    def _mark(self, letter: DeadLetter) -> str:
        """A position alone would be used again if the dead-letter topic were made anew."""
        return f"{letter.position}:{letter.origin.shard}:{letter.origin.offset}"

    def backlog(self, group: str) -> int | None:
        redrive = self.redrive_topic(group)
        topics = (self.topic, redrive) if any(self.admin.offsets(redrive, OffsetSpec.latest())) else (self.topic,)
        return sum(len(span) for topic in topics for span in self._unread(group, topic))

    def _unread(self, group: str, topic: str) -> list[range]:
        committed = self.admin.committed(self.group_id(group), topic)
        firsts, ends = (self.admin.offsets(topic, spec) for spec in (OffsetSpec.earliest(), OffsetSpec.latest()))
        return [
            range(max(committed.get(n, 0), first), end)
            for n, (first, end) in enumerate(zip(firsts, ends, strict=False))
        ]

    def has_group(self, group: str) -> bool:
        return bool(
            self.admin.partitions(self.redrive_topic(group)) or self.admin.committed(self.group_id(group), self.topic)
        )

    def observe(self, group: str) -> tuple[int | None, list[ShardView]]:
        """Redriven events count too, and are as old as their redrive."""
        topics, group_id = (self.topic, self.redrive_topic(group)), self.group_id(group)
        unread = [self._unread(group, topic) for topic in topics]
        times = [self.admin.first_times(topic, group_id, each) for topic, each in zip(topics, unread, strict=True)]
        members = self.admin.assignments(group_id, self.topic)
        return len(members), [
            ShardView(
                sum(len(each[shard]) for each, found in zip(unread, times, strict=True) if shard in found),
                sum(shard in each for each in members),
                sum(each[shard].start for each in unread if shard < len(each)),
                min((each[shard] for each in times if shard in each), default=None),
            )
            for shard in range(len(unread[0]))
        ]

    def letters_mark(self, group: str) -> object:
        return [self.admin.offsets(each, OffsetSpec.latest()) for each in (self._dead_topic, self.redrive_topic(group))]

    def positions(self, group: str) -> list[int] | None:
        committed = self.admin.committed(self.group_id(group), self.topic)
        return [committed.get(shard, 0) for shard in range(self.shard_count())]

    def retained(self) -> tuple[list[int], list[Record]]:
        messages = self.admin.read(self.topic, self.group_id("audit"))
        return self.admin.offsets(self.topic, OffsetSpec.earliest()), [delivery_of(m, self.topic) for m in messages]

    def drain(self, group: str) -> Iterator[Record]:
        group_id = self.group_id(group)
        for topic in (self.topic, self.redrive_topic(group)):
            for message in self.admin.read(topic, group_id, self.admin.committed(group_id, topic)):
                yield delivery_of(message, self.topic)

    def delete(self, groups: Iterable[str]) -> None:
        groups = list(groups)
        for group in groups:
            self.admin.delete_group(self.group_id(group))
        self.admin.delete_topics([self.topic, self._dead_topic, *map(self.redrive_topic, groups)])

    def node_count(self) -> int:
        return self.admin.nodes

    def broker_version(self) -> None:
        """Kafka's protocol does not tell it. This still proves that the broker answers."""
        self.admin.client.poll(0)

    def close(self) -> None:
        self.__dict__.pop("admin", None)
