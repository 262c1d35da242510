"""The `kafka` lane: partitions and a consumer group."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial
from math import ceil

from confluent_kafka.admin import OffsetSpec

from brokerlab.consumers.contract import DeadLetterWriter, Source
from brokerlab.consumers.dead_letters import DeadLetter
from brokerlab.consumers.kafka.commits import Commit
from brokerlab.consumers.kafka.letters import KafkaLetterWriter
from brokerlab.consumers.kafka.messages import delivery_of
from brokerlab.consumers.kafka.placing import Subscription
from brokerlab.consumers.kafka.source import KafkaSource
from brokerlab.errors import BrokerError, InputError, Unreachable
from brokerlab.lanes.contract import LETTER_LIMITS, Lane, Setup, ShardView, SourceOptions
from brokerlab.lanes.kafka.admin import KafkaAdmin
from brokerlab.lanes.kafka.creation import ensure_letter_topic, ensure_topic, expiry, has_letter_settings
from brokerlab.lanes.kafka.letters import REDRIVEN_FROM, LetterReader, mark_of
from brokerlab.lanes.kafka.redrives import (
    COMMITTED,
    CREATED,
    GroupRecord,
    ProgressWriter,
    group_lock,
    read_group_record,
)
from brokerlab.lanes.start import Start, check_offsets
from brokerlab.producers.contract import Limits, Receipt, Sender, SendError, send_all, send_in_key_order
from brokerlab.producers.kafka import KafkaSender
from brokerlab.transport.addresses import KafkaAddress
from brokerlab.transport.kafka import Denied
from brokerlab.transport.record import Record

log = logging.getLogger("brokerlab")


def require_confirmed(receipts: Iterable[Receipt]) -> None:
    if failed := [receipt for receipt in receipts if receipt.outcome != "confirmed"]:
        raise SendError(failed)


class KafkaLane(Lane):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.address = KafkaAddress.parse(setup.address, setup.client_settings)
        self._dead_topic = setup.topic + setup.dead_letter_suffix
        self._redrive_starts: dict[str, dict[int, int]] = {}  # by group, where commits are missing

    @cached_property
    def admin(self) -> KafkaAdmin:
        return KafkaAdmin(self.address)

    def group_id(self, group: str) -> str:
        return self.setup.group_prefix + group

    def redrive_topic(self, group: str) -> str:
        return f"{self.topic}.redrive.{group}"

    def progress_topic(self, group: str) -> str:
        return f"{self.topic}.redriven.{group}"

    def _lock_id(self, group: str) -> str:
        return f"{self.group_id(group)}:redrive-lock:{self.topic}"

    def shard_count(self) -> int:
        return self.admin.partitions(self.topic)

    def create(self, shards: int) -> int:
        return ensure_topic(self.admin, self.topic, shards, self.setup.storage_over({}))

    def grow(self, shards: int) -> None:
        self.admin.grow_topic(self.topic, shards)

    def create_group(self, group: str, start: Start) -> bool:
        ensure_letter_topic(self.admin, self._dead_topic, self.shard_count(), self.topic)
        group_id, redrive = self.group_id(group), self.redrive_topic(group)
        # The commits are read last, since a member that starts at the same time writes them first.
        redrive_ends = self.admin.offsets(redrive, OffsetSpec.latest())
        record = GroupRecord()
        if redrive_ends:
            record = read_group_record(self.admin, self.progress_topic(group), group_id, self.admin.topic_id(redrive))
        has_commits = bool(self.admin.committed(group_id, self.topic))
        known = has_commits or bool(record.state) or self._used_without_record(group, record, redrive_ends)
        if known and any(redrive_ends):
            self._restore_redrive_commits(group, redrive_ends, record.progress, all_expired=not has_commits)
        if known and not has_commits:
            self._restore_commits(group, warn=record.state != CREATED)
        new = not known and self._place(group, start)
        refusal = None if record.readable else self._ensure_progress_topic(group)
        self._ensure_redrive_topic(group)
        if refusal and new and start != "start":
            log.warning("%s; if the commits of %s expire, it can be taken for new and skip events", refusal, group)
        if not refusal and record.state != COMMITTED:
            self._write_record(group, record.state)
        return new

    def _ensure_redrive_topic(self, group: str) -> None:
        shards, redrive = self.shard_count(), self.redrive_topic(group)
        if ensure_letter_topic(self.admin, redrive, shards, self.topic) < shards:
            try:
                self.admin.grow_topic(redrive, shards)
            except Denied as error:
                log.warning("%s; a redriven event may run beside another of its key", error)

    def _used_without_record(self, group: str, record: GroupRecord, redrive_ends: list[int]) -> bool:
        """Whether the redrive topic shows a group that left no record, as the first release's did not."""
        if not redrive_ends or record.has_others:
            return False
        return any(redrive_ends) or (not record.readable and has_letter_settings(self.admin, self.redrive_topic(group)))

    def _place(self, group: str, start: Start) -> bool:
        group_id = self.group_id(group)
        offsets = {**self._resolve("start"), **self._resolve(start)}
        if self.admin.set_committed(group_id, self.topic, offsets):
            return True
        if self.admin.committed(group_id, self.topic):  # another member was quicker
            return False
        if start != "start":  # a member without commits begins at the start by itself
            raise self._in_use(group, "placed")
        return True

    def _restore_commits(self, group: str, *, warn: bool) -> None:
        """Nothing tells how far the group had got, so only the start is sure to skip nothing."""
        spans = self.admin.spans(self.topic)
        self.admin.set_committed(self.group_id(group), self.topic, {n: span.start for n, span in enumerate(spans)})
        if warn and (kept := sum(map(len, spans))):
            log.warning(
                "the group %s is not new but has no commits on %s, as when they have expired. It reads from the "
                "start, so up to %d events repeat; only a rewind moves it",
                *(group, self.topic, kept),
            )

    def _restore_redrive_commits(
        self, group: str, ends: list[int], recorded: Mapping[int, int], *, all_expired: bool
    ) -> None:
        group_id, redrive = self.group_id(group), self.redrive_topic(group)
        committed = self.admin.committed(group_id, redrive)
        if not (missing := [number for number, end in enumerate(ends) if end and number not in committed]):
            return
        starts = {number: recorded[number] for number in missing if number in recorded}
        if all_expired and (unknown := {number: ends[number] for number in missing if number not in recorded}):
            log.warning("nothing records how far the group %s got in %s: those events count as handled", group, redrive)
            starts |= unknown
        self._redrive_starts[group] = starts  # for the source, as the group may have members on another topic
        self.admin.set_committed(group_id, redrive, starts)

    def rewind(self, group: str, start: Start) -> None:
        if not self.admin.set_committed(self.group_id(group), self.topic, self._resolve(start)):
            raise self._in_use(group, "rewound")

    def _in_use(self, group: str, doing: str) -> InputError:
        topics = {topic for member in self.admin.members(self.group_id(group)) for topic, _ in member}
        if not topics or self.topic in topics:
            return InputError(f"the group {group} is running, so it cannot be {doing}: stop it first")
        return InputError(
            f"the group {group} cannot be {doing} on {self.topic}, because consumers of the topic {min(topics)} use "
            "the same Kafka group, and Kafka moves only a group with no members: stop them first, or give each topic "
            "its own group name or group_prefix"
        )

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
        redrive = self.redrive_topic(group)
        topic_ids = {topic: self.admin.topic_id(topic) for topic in (self.topic, redrive)}
        reads = Subscription(self.group_id(group), self.topic, redrive, topic_ids)
        starts = self._redrive_starts.get(group, {})
        kept_in = None
        with suppress(Denied):
            kept_in = self.progress_topic(group) if self.admin.partitions(self.progress_topic(group)) else None
        progress = ProgressWriter(self.address, kept_in, reads.group_id, topic_ids[redrive], starts)
        return KafkaSource(self.address, reads, progress, prefetch, automatic=options.automatic)

    def letter_writer(self, group: str) -> DeadLetterWriter:
        for topic, what in ((self._dead_topic, "a dead letter"), (self.redrive_topic(group), "a redriven event")):
            if (config := self.admin.topic_config(topic)) is None:
                log.warning("this account may not read the settings of %s, so %s may expire unseen", topic, what)
            elif when := expiry(config):
                log.warning("the topic %s removes %s %s", topic, what, when)
        connect = partial(KafkaSender, self.address, self._dead_topic, LETTER_LIMITS)
        return KafkaLetterWriter(connect, self.group_id(group), self.admin.partitions(self._dead_topic))

    def _letter_reader(self, group: str) -> LetterReader:
        return LetterReader(self.admin, self._dead_topic, self.redrive_topic(group), self.group_id(group))

    def dead_letters(self, group: str) -> Iterator[DeadLetter]:
        reader = self._letter_reader(group)
        yield from (replace(letter, group=group) for letter in reader.letters())
        if not reader.knows_group and not self.has_group(group):
            raise InputError(f"the topic {self.topic} has no group {group} on this lane")

    def letter_counter(self, group: str) -> Callable[[], Counter[int]]:
        return self._letter_reader(group).count

    def group_sender(self, group: str) -> Sender:
        return KafkaSender(self.address, self.redrive_topic(group), LETTER_LIMITS)

    def redrive_lock(self, group: str) -> AbstractContextManager[object]:
        if not self.admin.partitions(self._dead_topic):
            return nullcontext()
        return group_lock(self.address, self._lock_id(group), self._dead_topic)

    def redrive(self, group: str, batches: Iterable[Sequence[DeadLetter]]) -> None:
        self.create_group(group, "start")
        self._record_progress(group)
        shards = self.admin.partitions(self.redrive_topic(group))
        try:
            with closing(self.group_sender(group)) as sender:
                for letters in batches:
                    records = [
                        replace(
                            each.record,
                            headers=[*each.record.headers, (REDRIVEN_FROM, mark_of(each))],
                            shard=None if each.origin.shard is None else each.origin.shard % shards,
                        )
                        for each in letters
                    ]
                    require_confirmed(send_in_key_order(sender, records).values())
        except SendError:
            self._keep_marks(group)
            raise
        self._keep_marks(group)

    def _record_progress(self, group: str) -> None:
        """Before events are redriven, so that they still count as waiting if the group's commits expire."""
        if refusal := self._ensure_progress_topic(group):
            log.warning("%s; if the group's commits expire, redriven events that still wait will be skipped", refusal)
        else:
            self._write_record(group)

    def _ensure_progress_topic(self, group: str) -> BrokerError | None:
        """None once it exists, or why the cluster refuses it. A group works without it."""
        try:
            if not self.admin.partitions(self.progress_topic(group)):
                ensure_topic(self.admin, self.progress_topic(group), 1, {"cleanup.policy": "compact"})
        except Unreachable:
            raise
        except BrokerError as refusal:
            return refusal
        return None

    def _write_record(self, group: str, recorded_state: str | None = None) -> None:
        """Unless the group is still in `recorded_state`. It has no commits yet if its name runs on another topic."""
        group_id, redrive = self.group_id(group), self.redrive_topic(group)
        state = COMMITTED if self.admin.committed(group_id, self.topic) else CREATED
        if state == recorded_state:
            return
        positions = self._redrive_starts.get(group, {}) | self.admin.committed(group_id, redrive)
        writer = ProgressWriter(self.address, self.progress_topic(group), group_id, self.admin.topic_id(redrive), {})
        with closing(writer):
            for number in range(self.admin.partitions(redrive)):
                writer.write(number, positions.get(number, 0))
            writer.write("state", state)

    def _keep_marks(self, group: str) -> None:
        """If the redrive topic may forget what was redriven, say so beside the letters too."""
        config = self.admin.topic_config(self.redrive_topic(group))
        if config is None or expiry(config):
            with closing(KafkaSender(self.address, self._dead_topic, LETTER_LIMITS)) as sender:
                require_confirmed(send_all(sender, self._letter_reader(group).missing_marks()))

    def backlog(self, group: str) -> int | None:
        redrive = self.redrive_topic(group)
        topics = (self.topic, redrive) if any(self.admin.offsets(redrive, OffsetSpec.latest())) else (self.topic,)
        commits = ((topic, self.admin.commits(self.group_id(group), topic)) for topic in topics)
        return sum(len(span) for topic, committed in commits for span in self._unread(topic, committed))

    def _unread(self, topic: str, commits: Mapping[int, Commit]) -> list[range]:
        firsts, ends = (self.admin.offsets(topic, spec) for spec in (OffsetSpec.earliest(), OffsetSpec.latest()))
        return [
            range(max(commits[n].offset if n in commits else 0, first), end)
            for n, (first, end) in enumerate(zip(firsts, ends, strict=False))
        ]

    def has_group(self, group: str) -> bool:
        return bool(
            self.admin.partitions(self.redrive_topic(group)) or self.admin.committed(self.group_id(group), self.topic)
        )

    def observe(self, group: str) -> tuple[int | None, list[ShardView]]:
        """Redriven events count too, and are as old as their redrive."""
        topics, group_id = (self.topic, self.redrive_topic(group)), self.group_id(group)
        commits = [self.admin.commits(group_id, topic) for topic in topics]
        unread = [self._unread(topic, each) for topic, each in zip(topics, commits, strict=True)]
        times = [self.admin.first_times(topic, group_id, each) for topic, each in zip(topics, unread, strict=True)]
        members = [
            own
            for held in self.admin.members(group_id)
            if (own := {number for topic, number in held if topic == self.topic}) or not held  # not another topic's
        ]
        owned = {shard for member in members for shard in member}
        return len(members), [
            ShardView(
                sum(len(each[shard]) for each, found in zip(unread, times, strict=True) if shard in found),
                sum(shard in each for each in members),
                sum(each[shard].start for each in unread if shard < len(each)),
                min((each[shard] for each in times if shard in each), default=None),
                commits[0][shard].holding_since if shard in owned and shard in commits[0] else None,
            )
            for shard in range(len(unread[0]))
        ]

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
            self.admin.delete_group(self._lock_id(group))
        own = [name(group) for group in groups for name in (self.redrive_topic, self.progress_topic)]
        self.admin.delete_topics([self.topic, self._dead_topic, *own])

    def node_count(self) -> int:
        return self.admin.nodes

    def broker_version(self) -> None:
        """Kafka's protocol does not tell it. This still proves that the broker answers."""
        self.admin.client.poll(0)

    def close(self) -> None:
        if admin := self.__dict__.pop("admin", None):
            admin.close()
