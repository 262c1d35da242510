"""What the RabbitMQ sources share: a connection that comes back, and the mail that it brings."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from brokerlab.consumers.contract import Delivery, Settlement, SourceListener, by_feed
from brokerlab.consumers.rabbitmq.subscription import Subscription
from brokerlab.errors import BrokerError
from brokerlab.transport.addresses import AmqpAddress
from brokerlab.transport.amqp import Connection

log = logging.getLogger("brokerlab")


class AmqpSource(ABC):
    can_requeue = True
    max_hold_seconds: float | None = None

    def __init__(self, address: AmqpAddress, *, automatic: bool = False) -> None:
        self._address, self._automatic = address, automatic
        self._connection: Connection | None = None
        self._node = 0
        self._subscriptions: set[Subscription] = set()
        self._stirred = False
        self._trouble = ""

    @abstractmethod
    def _join(self) -> None:
        """Subscribe on a new connection, forgetting the last."""

    def _sift(self, subscription: Subscription, arrivals: list[Delivery]) -> list[Delivery]:
        """Take some messages, and return those that are events to handle."""
        return arrivals

    @abstractmethod
    def _tend(self) -> None:
        """Do the upkeep that is due, such as handing shards over."""

    @abstractmethod
    def _drained(self, connection: Connection) -> bool: ...

    def set_holding(self, since: float | None) -> None:
        self._holding_since = since

    def open(self, listener: SourceListener) -> None:
        self._listener = listener
        try:
            self._connect()
        except BrokerError as error:  # the broker answered a moment ago, when the group was made
            self._give_up_connection(error)

    def poll(self, timeout: float) -> list[Delivery]:
        try:
            if self._connection is None:
                self._connect()
            assert self._connection
            self._connection.drive(timeout, lambda: not self._stirred and not any(e.mail for e in self._subscriptions))
            self._stirred = False
            for subscription in self._subscriptions:
                if subscription.channel.error:
                    raise subscription.channel.error
            self._tend()
            deliveries = []
            for subscription in list(self._subscriptions):
                if arrivals := subscription.collect():
                    deliveries += self._sift(subscription, arrivals)
        except BrokerError as error:
            self._give_up_connection(error)
            time.sleep(0.2)
            return []
        return deliveries

    def settle(self, deliveries: Sequence[Delivery], settlement: Settlement) -> None:
        for subscription, run in by_feed(deliveries):
            subscription.settle([each.token for each in run], settlement)

    def commit(self, *, wait: bool) -> None:
        for subscription in self._subscriptions:
            if wait or subscription.due:
                subscription.acknowledge()
        if wait:
            try:
                for subscription in self._subscriptions:
                    subscription.channel.barrier()
            except BrokerError as error:
                log.warning("%s; events may repeat", error)

    def caught_up(self) -> bool:
        try:
            return (
                self._connection is not None
                and self._drained(self._connection)
                and not any(each.mail for each in self._subscriptions)
            )
        except BrokerError:
            return False

    def wake(self) -> None:
        if not self._stirred:
            self._stirred = True
            if connection := self._connection:
                connection.soon(lambda: None)

    def close(self) -> None:
        for subscription in self._subscriptions:
            subscription.close()
        if self._connection:
            self._connection.close()

    def _subscribe(self, queue: str, shard: int, prefetch: int, **arguments: Any) -> Subscription:
        assert self._connection
        named = {f"x-{name.replace('_', '-')}": value for name, value in arguments.items()}
        subscription = Subscription(self._connection, queue, shard, prefetch, named, automatic=self._automatic)
        self._subscriptions.add(subscription)
        return subscription

    def _unsubscribe(self, subscription: Subscription) -> None:
        self._subscriptions.remove(subscription)
        subscription.close()

    def _connect(self) -> None:
        self._connection = Connection.connect(self._address, self._node)
        self._node = self._connection.node + 1
        self._join()
        self._trouble = ""

    def _give_up_connection(self, error: BrokerError) -> None:
        if self._trouble != str(error):
            log.warning("%s; connecting again", error)
        self._trouble = str(error)
        self._listener.release(self._subscriptions)
        for subscription in self._subscriptions:
            subscription.closed = True
            subscription.acknowledge()
        self._subscriptions = set()
        if self._connection:
            self._connection.close()
        self._connection = None
