"""A member of a Kafka share group. The client is a preview: it cannot renew a lock or name its partitions."""

import logging
import threading
import time

from confluent_kafka import AcknowledgeType, KafkaException, Message, ShareConsumer

from brokerlab.consumers.contract import Delivery, Release, Settlement
from brokerlab.consumers.kafka import delivery_of
from brokerlab.transport.addresses import KafkaAddress
from brokerlab.transport.kafka import DENIED, REQUEST_SECONDS, open_client, translate

_QUIET_SECONDS = 6.0
"""Longer than the broker's default heartbeat, by which partitions are handed out."""

log = logging.getLogger("brokerlab")


class ShareSource:
    can_requeue = True

    def __init__(
        self,
        address: KafkaAddress,
        topic: str,
        redrive: str,
        group_id: str,
        prefetch: int,
        delivery_limit: int,
    ) -> None:
        self._address, self._topic, self._redrive = address, topic, redrive
        self._group_id, self._prefetch, self._delivery_limit = group_id, prefetch, delivery_limit
        self._held: set[Message] = set()
        self._unsent = False
        self._settled = threading.Event()
        self._client: ShareConsumer | None = None

    def open(self, release: Release) -> None:
        fixed = {"group.id": self._group_id, "share.acknowledgement.mode": "explicit"}
        defaults = {"max.poll.records": self._prefetch, "fetch.wait.max.ms": 100}
        self._client = open_client(ShareConsumer, self._address, defaults, fixed)
        self._client.subscribe([self._topic, self._redrive])
        self._quiet_at = time.monotonic() + 2 * _QUIET_SECONDS  # joining takes a heartbeat of its own

    def poll(self, timeout: float) -> list[Delivery]:
        assert self._client
        if self._held:  # the client fetches nothing until the whole batch is settled
            self._settled.wait(timeout)
            self._settled.clear()
            return []
        try:
            messages = self._client.poll(timeout)
        except KafkaException as failure:
            self._report(f"read {self._topic}", failure)
            return []
        deliveries = []
        for message in messages:
            if error := message.error():
                log.warning("%s: %s", self._address, error.str())
                continue
            delivery = delivery_of(message, self._topic)
            delivery.returns = (message.delivery_count() or 1) - 1
            delivery.last_chance = delivery.returns + 1 >= self._delivery_limit
            self._held.add(message)
            deliveries.append(delivery)
        if deliveries:
            self._quiet_at = time.monotonic() + _QUIET_SECONDS
        return deliveries

    def settle(self, delivery: Delivery, settlement: Settlement) -> None:
        assert self._client
        verdict = AcknowledgeType.ACCEPT if settlement == "done" else AcknowledgeType.RELEASE
        self._client.acknowledge(delivery.token, verdict)
        self._held.remove(delivery.token)
        self._unsent = True
        self._quiet_at = time.monotonic() + _QUIET_SECONDS

    def commit(self, *, wait: bool) -> None:
        if self._client and self._unsent:
            self._unsent = False
            try:
                for failure in self._client.commit_sync(REQUEST_SECONDS).values():
                    if failure:
                        raise failure
            except KafkaException as failure:
                self._report("acknowledge, so events may repeat", failure)

    def shards(self) -> None:
        return None

    def caught_up(self) -> bool:
        """The client cannot ask, so this goes by silence."""
        return time.monotonic() > self._quiet_at

    def wake(self) -> None:
        if not self._settled.is_set():
            self._settled.set()

    def close(self) -> None:
        if self._client:
            try:
                self.commit(wait=True)
            finally:
                self._client.close()

    def _report(self, doing: str, failure: KafkaException) -> None:
        cause = failure.args[0]
        if cause.fatal() or cause.code() in DENIED:
            raise translate(self._address, doing, cause) from None
        log.warning("%s", translate(self._address, doing, cause))
