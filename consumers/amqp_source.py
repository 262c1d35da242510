"""What the RabbitMQ sources share: a connection that comes back, and the mail from its thread."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from typing import Any

from brokerlab.consumers.contract import Delivery, Release, Settlement
from brokerlab.consumers.subscription import Arrival, Subscription
from brokerlab.errors import BrokerError
from brokerlab.transport.addresses import AmqpAddress
from brokerlab.transport.amqp import Link

log = logging.getLogger("brokerlab")


class AmqpSource(ABC):
    can_requeue = True

    def __init__(self, address: AmqpAddress, *, automatic: bool = False) -> None:
        self._address, self._automatic = address, automatic
        self._link: Link | None = None
        self._node = 0
        self._subscriptions: set[Subscription] = set()
        self._mail: deque[Arrival] = deque()
        self._stirred = threading.Event()
        self._trouble = ""

    @abstractmethod
    def _join(self) -> None:
        """Subscribe on a new connection, forgetting the last."""

    @abstractmethod
    def _read(self, subscription: Subscription, tag: int, properties: Any, body: bytes) -> Delivery | None:
        """Take one message, and return its delivery if it is an event to handle."""

    @abstractmethod
    def _tend(self) -> None:
        """Do the upkeep that is due, such as handing shards over."""

    @abstractmethod
    def _drained(self, link: Link) -> bool: ...

    def open(self, release: Release) -> None:
        self._release = release
        try:
            self._connect()
        except BrokerError as error:  # the broker answered a moment ago, when the group was made
            self._give_up_connection(error)

    def poll(self, timeout: float) -> list[Delivery]:
        try:
            if self._link is None:
                self._connect()
            if not self._mail:
                self._stirred.wait(timeout)
            self._stirred.clear()
            for subscription in self._subscriptions:
                if subscription.channel.error:
                    raise subscription.channel.error
            self._tend()
            mail, deliveries = self._mail, []
            for _ in range(len(mail)):
                arrival = mail.popleft()
                if not arrival[0].closed and (delivery := self._read(*arrival)):
                    deliveries.append(delivery)
        except BrokerError as error:
            self._give_up_connection(error)
            time.sleep(0.2)
            return []
        return deliveries

    def settle(self, delivery: Delivery, settlement: Settlement) -> None:
        assert isinstance(delivery.feed, Subscription)
        delivery.feed.settle(delivery.token, settlement)

    def commit(self, *, wait: bool) -> None:
        for subscription in self._subscriptions:
            subscription.acknowledge()
        if wait:
            try:
                for subscription in self._subscriptions:
                    subscription.channel.barrier()
            except BrokerError as error:
                log.warning("%s; events may repeat", error)

    def caught_up(self) -> bool:
        try:
            return self._link is not None and self._drained(self._link) and not self._mail
        except BrokerError:
            return False

    def wake(self) -> None:
        if not self._stirred.is_set():
            self._stirred.set()

    def close(self) -> None:
        for subscription in self._subscriptions:
            subscription.close()
        if self._link:
            self._link.close()

    def _subscribe(self, queue: str, shard: int, prefetch: int, **arguments: Any) -> Subscription:
        assert self._link
        named = {f"x-{name.replace('_', '-')}": value for name, value in arguments.items()}
        subscription = Subscription(self._link, queue, shard, self._arrive, prefetch, named, automatic=self._automatic)
        self._subscriptions.add(subscription)
        return subscription

    def _unsubscribe(self, subscription: Subscription) -> None:
        self._subscriptions.remove(subscription)
        subscription.close()

    def _arrive(self, arrival: Arrival) -> None:
        self._mail.append(arrival)
        self.wake()

    def _connect(self) -> None:
        self._link = Link.connect(self._address, self._node)
        self._node = self._link.node + 1
        self._join()
        self._trouble = ""

    def _give_up_connection(self, error: BrokerError) -> None:
        if self._trouble != str(error):
            log.warning("%s; connecting again", error)
        self._trouble = str(error)
        self._release(self._subscriptions)
        for subscription in self._subscriptions:
            subscription.closed = True
            subscription.acknowledge()
        self._subscriptions = set()
        if self._link:
            self._link.close()
        self._link, self._mail = None, deque()
