"""The `kafka-share` lane: the same topic, read by a share group."""

import logging
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing

from confluent_kafka.admin import ConfigEntry, ConfigSource

from brokerlab.consumers.contract import CrashCounter, Delivery, Source, SourceListener
from brokerlab.consumers.kafka.share import Share, ShareSource
from brokerlab.errors import BrokerError, InputError, Unreachable
from brokerlab.lanes.contract import ShardView, SourceOptions
from brokerlab.lanes.kafka.creation import ensure_letter_topic, ensure_topic
from brokerlab.lanes.kafka.lane import KafkaLane, require_confirmed
from brokerlab.lanes.start import Start
from brokerlab.producers.contract import Limits, Sender, send_all
from brokerlab.producers.kafka import KafkaSender
from brokerlab.transport.kafka import Denied
from brokerlab.transport.record import Record

_RESET, _LIMIT = "share.auto.offset.reset", "share.delivery.count.limit"
_ISOLATION = "share.isolation.level"
_DEFAULT_LIMIT, _HIGHEST_LIMIT = 5, 10
_BATCH = 10
"""A member is handed whole producer batches, and must settle each within one lock."""
_END_MARK = "brokerlab-audit"

log = logging.getLogger("brokerlab")


def _is_set(config: Mapping[str, ConfigEntry], name: str) -> bool:
    """For this group, and not only by default."""
    return name in config and ConfigSource(config[name].source) == ConfigSource.GROUP_CONFIG


class ShareLane(KafkaLane):
    def group_id(self, group: str) -> str:
        """A share group's settings cover all its topics, and its id cannot be a consumer group's."""
        return f"{self.topic}:share:{group}"

    def redrive_topic(self, group: str) -> str:
        return f"{self.topic}.share-redrive.{group}"

    def _group_ids(self, group: str) -> dict[str, str]:
        return {self.topic: self.group_id(group), self.redrive_topic(group): f"{self.group_id(group)}:redrive"}

    def create(self, shards: int) -> int:
        config = {name: value for name, value in self.setup.storage_over({}).items() if name != _LIMIT}
        return ensure_topic(self.admin, self.topic, shards, config)

    def create_group(self, group: str, start: Start) -> bool:
        ensure_letter_topic(self.admin, self._dead_topic, self.shard_count(), self.topic)
        new = self._place_if_new(group, start)
        self._ensure_redrive_topic(group)
        return new

    def _place_if_new(self, group: str, start: Start) -> bool:
        main, redrive = self._group_ids(group).values()
        config = self.admin.group_config(main)
        if config is None:
            log.warning(
                "this account may not read the settings of the share group %s. Unless it has %s=earliest and "
                "%s=read_committed, it skips earlier events and handles aborted ones",
                *(main, _RESET, _ISOLATION),
            )
            return False
        if _RESET not in config:
            raise BrokerError(f"{self.address} has no share groups: they need Kafka 4.2")
        if _is_set(config, _RESET):
            self._check_settings(main, config)
            return False
        limit = self.setup.storage.get(_LIMIT, _HIGHEST_LIMIT) if _LIMIT in config else None
        more = {_LIMIT: str(limit)} if limit else {}
        more |= {} if _is_set(config, _ISOLATION) else {_ISOLATION: "read_committed"}
        self._configure(redrive, {_RESET: "earliest", **more})
        self._configure(main, {_RESET: "earliest" if start == "start" else "latest", **more})  # last: it is now placed
        return True

    def _check_settings(self, group_id: str, config: Mapping[str, ConfigEntry]) -> None:
        """Of a group that exists. An isolation level that someone chose for it stays."""
        wanted = self.setup.storage.get(_LIMIT)
        if wanted and _LIMIT in config and str(wanted) != (found := config[_LIMIT].value):
            log.warning(
                "the group %s exists, and keeps its own settings: %s is %s, not %s", group_id, _LIMIT, found, wanted
            )
        if not _is_set(config, _ISOLATION):
            try:
                self._configure(group_id, {_ISOLATION: "read_committed"})
            except Denied as error:
                log.warning("%s; it handles aborted events until it has %s=read_committed", error, _ISOLATION)

    def _record_progress(self, group: str) -> None:
        """A share group's positions do not expire."""

    def rewind(self, group: str, start: Start) -> None:
        if start != "start":
            raise InputError("kafka-share can be rewound only to the start")
        if not self.admin.delete_group(self.group_id(group)):
            raise InputError(f"the group {group} is running, so it cannot be rewound: stop it first")
        self._configure(self.group_id(group), {_RESET: "earliest"})

    def _configure(self, group_id: str, settings: Mapping[str, str]) -> None:
        self.admin.set_group_config(group_id, settings)
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:  # a member that came before the settings would start at the end
            config = self.admin.group_config(group_id) or {}
            if all(_is_set(config, name) and config[name].value == value for name, value in settings.items()):
                return
            time.sleep(0.02)
        raise Unreachable(f"{self.address} did not apply the settings of {group_id}")

    def sender(self, limits: Limits) -> Sender:
        return KafkaSender(self.address, self.topic, limits, {"batch.num.messages": _BATCH})

    def source(self, group: str, options: SourceOptions) -> Source:
        shares = []
        for topic, group_id in self._group_ids(group).items():
            entry = (self.admin.group_config(group_id) or {}).get(_LIMIT)
            limit = int(entry.value) if entry and entry.value else _DEFAULT_LIMIT
            shares.append(Share(topic, group_id, limit, self.admin.topic_id(topic)))
        return ShareSource(
            self.address, shares, options.prefetch or max(_BATCH, 4 * options.at_once), automatic=options.automatic
        )

    def crash_counter(self, group: str) -> CrashCounter:
        return _OffsetCrashCounter(self, group)

    def backlog(self, group: str) -> None:
        return None

    def has_group(self, group: str) -> bool:
        return bool(self.admin.partitions(self.redrive_topic(group)))

    def observe(self, group: str) -> tuple[None, list[ShardView]]:
        return None, [ShardView()] * self.shard_count()

    def positions(self, group: str) -> None:
        return None

    def drain(self, group: str) -> Iterator[Record]:
        """The client cannot ask what is left, so this ends each partition with a mark and reads up to it."""
        mark, unread = os.urandom(8), set(range(self.shard_count()))
        with closing(self.sender(Limits())) as sender:
            require_confirmed(send_all(sender, [Record(None, None, b"", [(_END_MARK, mark)], n) for n in unread]))
        with closing(self.source(group, SourceOptions(1, 500, None))) as source:
            source.open(SourceListener())
            deadline = time.monotonic() + 30
            while unread:
                if time.monotonic() > deadline:
                    raise Unreachable(f"{self.address}: the share group {group} stopped answering")
                for delivery in source.poll(0.1):
                    source.settle([delivery], "done")
                    deadline = time.monotonic() + 30
                    found = dict(delivery.headers).get(_END_MARK)
                    if found is None:
                        yield delivery
                    elif found == mark:
                        unread.discard(delivery.shard or 0)

    def delete(self, groups: Iterable[str]) -> None:
        groups = list(groups)
        for group_id in (each for group in groups for each in self._group_ids(group).values()):
            present = (self.admin.group_config(group_id) or {}).keys() & {_RESET, _LIMIT, _ISOLATION}
            self.admin.set_group_config(group_id, dict.fromkeys(present))
            self.admin.delete_group(group_id)
        super().delete(groups)


class _OffsetCrashCounter:
    """Keeps an event's count as the committed offset of a consumer group named after it."""

    def __init__(self, lane: ShareLane, group: str) -> None:
        self._lane, self._group = lane, group

    def _name(self, delivery: Delivery) -> str:
        redriven = "r" if delivery.offset is None else ""
        return f"{self._lane.group_id(self._group)}:strikes:{delivery.shard}:{redriven}{delivery.token.offset()}"

    def add(self, delivery: Delivery) -> int:
        admin, topic = self._lane.admin, self._lane.topic
        before = admin.committed(self._name(delivery), topic).get(0, 0)
        admin.set_committed(self._name(delivery), topic, {0: before + 1})
        return before

    def clear(self, delivery: Delivery) -> None:
        try:
            self._lane.admin.delete_group(self._name(delivery))
        except Denied:  # the group then expires by itself
            self._lane.admin.set_committed(self._name(delivery), self._lane.topic, {0: 0})

    def close(self) -> None:
        pass
