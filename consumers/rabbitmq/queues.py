"""A consumer of RabbitMQ queues: competing on one, or owning some of a set of single-active ones."""

import time
from collections.abc import Sequence

from brokerlab.consumers.contract import Delivery, Settlement
from brokerlab.consumers.rabbitmq.claims import Claims
from brokerlab.consumers.rabbitmq.source import AmqpSource
from brokerlab.consumers.rabbitmq.subscription import Subscription
from brokerlab.transport.addresses import AmqpAddress
from brokerlab.transport.amqp import Connection

QUICK_PREFETCH = 2000
_QUICK_RATE, _SLOW_RATE, _GAUGE_SECONDS = 2000, 500, 0.02


class QueueSource(AmqpSource):
    """With `claims` the queues are single-active, and all members must use one prefetch: a quorum queue
    puts returned events behind those returned earlier, so a member that took only part would reorder them.
    """

    def __init__(
        self, address: AmqpAddress, queues: Sequence[str], prefetch: int, claims: Claims | None, *, automatic: bool
    ) -> None:
        super().__init__(address, automatic=automatic)
        self._queues, self._prefetch, self._claims = queues, prefetch, claims

    def shards(self) -> None:
        return None

    def _join(self) -> None:
        assert self._connection
        if self._claims:
            self._claims.listen(self._connection)
        for shard in range(len(self._queues)):
            self._attach(shard)
        if self._claims:
            self._claims.announce()

    def _attach(self, shard: int) -> None:
        arguments = {"priority": self._claims.mine[shard]} if self._claims else {}
        self._subscribe(self._queues[shard], shard, self._prefetch, **arguments)

    def _tend(self) -> None:
        if self._claims and (lost := self._claims.outranked()):
            held = {each for each in self._subscriptions if each.shard in lost and len(each)}
            self._listener.release(held)
            for subscription in held:
                self._unsubscribe(subscription)
                self._attach(subscription.shard)

    def _drained(self, connection: Connection) -> bool:
        with connection.channel() as channel:
            return not any(channel.call("queue_declare", q, passive=True).message_count for q in self._queues)


class AdaptivePrefetchSource(QueueSource):
    """Competes on one queue. A small prefetch shares slow work fairly, and would starve a quick handler.

    So the prefetch rises while the handler is quick, and falls again when it is slow.
    """

    def __init__(self, address: AmqpAddress, queue: str, prefetch: int) -> None:
        super().__init__(address, [queue], prefetch, None, automatic=False)
        self._rate, self._settled, self._gauged_at = 0.0, 0, time.monotonic()

    def settle(self, deliveries: Sequence[Delivery], settlement: Settlement) -> None:
        super().settle(deliveries, settlement)
        self._settled += len(deliveries)

    def commit(self, *, wait: bool) -> None:
        if (seconds := time.monotonic() - self._gauged_at) > _GAUGE_SECONDS:
            self._rate, self._settled, self._gauged_at = self._settled / seconds, 0, self._gauged_at + seconds
        if wait or not any(self._rising(each) for each in self._subscriptions):  # acks wait until it is saturated
            super().commit(wait=wait)

    def _rising(self, subscription: Subscription) -> bool:
        return self._rate > _QUICK_RATE and subscription.prefetch < QUICK_PREFETCH and subscription.may_change

    def _tend(self) -> None:
        for each in self._subscriptions:
            falling = self._rate < _SLOW_RATE and each.prefetch > self._prefetch and each.may_change
            if (falling or self._rising(each)) and each.saturated:
                each.change_prefetch(self._prefetch if falling else QUICK_PREFETCH)
