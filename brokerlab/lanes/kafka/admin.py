"""The questions and changes that the Kafka lanes put to a cluster."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import Any

from confluent_kafka import (
    Consumer,
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    Message,
    TopicPartition,
)
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    OffsetSpec,
    ResourceType,
)
from confluent_kafka.cimpl import NewPartitions, NewTopic

from brokerlab.errors import BrokerError, Unreachable
from brokerlab.transport.addresses import KafkaAddress
from brokerlab.transport.kafka import DENIED, REQUEST_SECONDS, open_client, translate

_PATIENCE_SECONDS = 20.0
_BUSY = (
    KafkaError.UNKNOWN_MEMBER_ID,
    KafkaError.NON_EMPTY_GROUP,
    KafkaError.REBALANCE_IN_PROGRESS,
    KafkaError.STALE_MEMBER_EPOCH,
)


class KafkaAdmin:
    def __init__(self, address: KafkaAddress) -> None:
        """Raises within REQUEST_SECONDS, with the cause, unless a broker answers."""
        self.address = address
        self._connect()

    def _connect(self) -> None:
        errors: deque[KafkaError] = deque(maxlen=50)
        settings = {"error_cb": errors.append, "log_level": 0, "allow.auto.create.topics": False}
        client: Any = open_client(AdminClient, self.address, settings)
        deadline = time.monotonic() + REQUEST_SECONDS
        answer = client.describe_cluster(request_timeout=REQUEST_SECONDS)
        while not answer.done() and time.monotonic() < deadline:
            client.poll(0.01)
            if denied := next((error for error in errors if error.code() in DENIED), None):
                raise translate(self.address, "log in", denied)
        if not answer.done() or answer.exception():
            causes = [error.str() for error in errors if error.code() != KafkaError._ALL_BROKERS_DOWN]
            raise Unreachable(f"cannot reach {self.address}: {causes[-1] if causes else 'no answer in time'}")
        client.poll(0)
        errors.clear()
        self.client, self._errors, self.nodes = client, errors, len(answer.result().nodes)

    def ask(
        self, doing: str, request: Callable[[], Mapping[Any, Future[Any]]], *, allow: Iterable[int] = ()
    ) -> list[Any]:
        """Each result, or its KafkaError if allowed. Asks again while a leader or coordinator is on its way."""

        def attempt() -> list[Any]:
            results = []
            for future in request().values():
                try:
                    results.append(future.result())
                except KafkaException as failure:
                    if failure.args[0].code() not in allow:
                        raise
                    results.append(failure.args[0])
            return results

        results: list[Any] = self._persist(doing, attempt)
        return results

    def partitions(self, topic: str) -> int:
        described = self._describe(topic)
        return len(described.partitions) if described else 0

    def leaders(self, topic: str) -> list[int]:
        partitions = self._describe(topic).partitions
        return [partitions[number].leader for number in sorted(partitions)]

    def ensure_topic(self, topic: str, partitions: int, config: Mapping[str, Any]) -> int:
        if existing := self.partitions(topic):
            return existing
        replicas = min(3, self.nodes)
        settings = {"min.insync.replicas": 2 if replicas == 3 else 1, **config}
        new = NewTopic(topic, partitions, replicas, config={name: str(value) for name, value in settings.items()})
        self.ask(
            f"create the topic {topic}",
            lambda: self.client.create_topics([new], request_timeout=REQUEST_SECONDS),
            allow=[KafkaError.TOPIC_ALREADY_EXISTS],
        )
        return self._await_partitions(topic, 1)

    def grow_topic(self, topic: str, partitions: int) -> None:
        self.ask(
            f"add partitions to {topic}",
            lambda: self.client.create_partitions([NewPartitions(topic, partitions)], request_timeout=REQUEST_SECONDS),
            allow=[KafkaError.INVALID_PARTITIONS],
        )
        self._await_partitions(topic, partitions)

    def offsets(self, topic: str, spec: OffsetSpec) -> list[int]:
        wanted = {TopicPartition(topic, number): spec for number in range(self.partitions(topic))}
        if not wanted:
            return []
        found = self.ask(
            f"read the offsets of {topic}",
            lambda: self.client.list_offsets(wanted, request_timeout=REQUEST_SECONDS),
        )
        return [each.offset for each in found]

    def committed(self, group_id: str, topic: str) -> dict[int, int]:
        partitions = [TopicPartition(topic, number) for number in range(self.partitions(topic))]
        if not partitions:
            return {}

        def attempt() -> dict[int, int]:
            # Not the admin client: it crashes the process when a coordinator has moved or is still starting.
            fixed = {"group.id": group_id, "enable.auto.commit": False}
            with closing(open_client(Consumer, self.address, {"retry.backoff.ms": 20}, fixed)) as client:
                found = client.committed(partitions, REQUEST_SECONDS)
            if error := next((each.error for each in found if each.error), None):
                raise KafkaException(error)
            return {each.partition: each.offset for each in found if each.offset >= 0}

        return dict(self._persist(f"read the commits of {group_id}", attempt))

    def set_committed(self, group_id: str, topic: str, offsets: Mapping[int, int]) -> bool:
        """False if the group has members."""
        partitions = [TopicPartition(topic, number, offset, "") for number, offset in offsets.items()]
        request = [ConsumerGroupTopicPartitions(group_id, partitions)]

        def attempt() -> bool:
            try:
                (future,) = self.client.alter_consumer_group_offsets(request, request_timeout=REQUEST_SECONDS).values()
                for each in future.result().topic_partitions:
                    if each.error:
                        raise KafkaException(each.error)
            except KafkaException as failure:
                if failure.args[0].code() in _BUSY:
                    return False
                raise
            return True

        return bool(self._persist(f"place the group {group_id}", attempt))

    def delete_group(self, group_id: str) -> bool:
        """False if the group has members."""
        (result,) = self.ask(
            f"delete the group {group_id}",
            lambda: self.client.delete_consumer_groups([group_id], request_timeout=REQUEST_SECONDS),
            allow=[KafkaError.GROUP_ID_NOT_FOUND, *_BUSY],
        )
        return not (isinstance(result, KafkaError) and result.code() in _BUSY)

    def delete_topics(self, topics: list[str]) -> None:
        self.ask(
            f"delete {topics[0]}",
            lambda: self.client.delete_topics(topics, request_timeout=REQUEST_SECONDS),
            allow=[KafkaError.UNKNOWN_TOPIC_OR_PART],
        )

    def set_topic_config(self, topic: str, name: str, value: str) -> None:
        entry = ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
        resource = ConfigResource(ResourceType.TOPIC, topic, incremental_configs=[entry])
        self.ask(
            f"configure {topic}",
            lambda: self.client.incremental_alter_configs([resource], request_timeout=REQUEST_SECONDS),
        )

    def group_config(self, group_id: str) -> dict[str, ConfigEntry]:
        resource = ConfigResource(ResourceType.GROUP, group_id)
        (found,) = self.ask(
            f"read the settings of {group_id}",
            lambda: self.client.describe_configs([resource], request_timeout=REQUEST_SECONDS),
        )
        return dict(found)

    def set_group_config(self, group_id: str, settings: Mapping[str, str | None]) -> None:
        """None removes a setting."""
        entries = [
            ConfigEntry(
                name,
                value or "",
                incremental_operation=AlterConfigOpType.SET if value else AlterConfigOpType.DELETE,
            )
            for name, value in settings.items()
        ]
        resource = ConfigResource(ResourceType.GROUP, group_id, incremental_configs=entries)
        self.ask(
            f"configure the group {group_id}",
            lambda: self.client.incremental_alter_configs([resource], request_timeout=REQUEST_SECONDS),
        )

    def assignments(self, group_id: str, topic: str) -> list[set[int]]:
        """Each member's partitions of the topic. A member that reads only other topics is left out."""
        (found,) = self.ask(
            f"describe the group {group_id}",
            lambda: self.client.describe_consumer_groups([group_id], request_timeout=REQUEST_SECONDS),
            allow=[KafkaError.GROUP_ID_NOT_FOUND],
        )
        held = [each.assignment.topic_partitions for each in getattr(found, "members", ())]
        own = [{each.partition for each in partitions if each.topic == topic} for partitions in held]
        return [numbers for numbers, partitions in zip(own, held, strict=True) if numbers or not partitions]

    def read(self, topic: str, group_id: str, starts: Mapping[int, int] | None = None) -> Iterator[Message]:
        """The topic's present messages, from `starts` or its beginning. Joins no group and commits nothing."""
        firsts, ends = self.offsets(topic, OffsetSpec.earliest()), self.offsets(topic, OffsetSpec.latest())
        spans = [range(max(first, (starts or {}).get(n, 0)), ends[n]) for n, first in enumerate(firsts)]
        return self._read(topic, group_id, spans, first_only=False)

    def first_times(self, topic: str, group_id: str, spans: Sequence[range]) -> dict[int, float]:
        """When the first message in each partition's span was sent. A span may hold transaction markers alone."""
        messages = self._read(topic, group_id, spans, first_only=True)
        return {each.partition() or 0: each.timestamp()[1] / 1000 for each in messages}

    def _read(self, topic: str, group_id: str, spans: Sequence[range], *, first_only: bool) -> Iterator[Message]:
        if not (unread := {number for number, span in enumerate(spans) if span}):
            return
        fixed = {"group.id": group_id, "enable.auto.commit": False, "enable.partition.eof": True}
        defaults = {"auto.offset.reset": "earliest", "fetch.wait.max.ms": 50, "fetch.queue.backoff.ms": 10}
        with closing(open_client(Consumer, self.address, defaults, fixed)) as client:
            client.assign([TopicPartition(topic, number, spans[number].start) for number in unread])
            while unread:
                message = client.poll(_PATIENCE_SECONDS)
                if message is None:
                    raise Unreachable(f"{self.address}: {topic} stopped answering")
                number, offset, error = message.partition() or 0, message.offset() or 0, message.error()
                if error and error.code() != KafkaError._PARTITION_EOF:
                    raise translate(self.address, f"read {topic}", error)
                if number not in unread:
                    continue
                if not error and offset < spans[number].stop:
                    yield message
                if error or first_only or offset + 1 >= spans[number].stop:
                    unread.discard(number)
                    client.pause([TopicPartition(topic, number)])

    def _describe(self, topic: str) -> Any:
        def attempt() -> Any:
            described = self.client.list_topics(topic, REQUEST_SECONDS).topics[topic]
            if described.error and described.error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
                raise KafkaException(described.error)
            return None if described.error else described

        return self._persist(f"describe the topic {topic}", attempt)

    def _await_partitions(self, topic: str, least: int) -> int:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            if (count := self.partitions(topic)) >= least and len(self.offsets(topic, OffsetSpec.latest())) >= least:
                return count  # each leader has answered
            time.sleep(0.02)
        raise BrokerError(f"{self.address}: the topic {topic} did not appear")

    def _persist(self, doing: str, attempt: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                self.client.poll(0)
                if self._errors:  # after a broker's restart, the old client never finds a coordinator again
                    self._connect()
                return attempt()
            except KafkaException as failure:
                error = translate(self.address, doing, failure.args[0])
                if not isinstance(error, Unreachable) or time.monotonic() > deadline:
                    raise error from None
                if failure.args[0].code() == KafkaError.NOT_COORDINATOR:  # the client would ask the same node again
                    self._errors.append(failure.args[0])
            time.sleep(0.05)
