"""A consumer of RabbitMQ queues: competing on one, or owning some of a set of single-active ones."""

from collections.abc import Sequence
from typing import Any

from brokerlab.consumers.amqp_source import AmqpSource
from brokerlab.consumers.claims import Claims
from brokerlab.consumers.contract import Delivery
from brokerlab.consumers.subscription import Subscription
from brokerlab.transport.addresses import AmqpAddress
from brokerlab.transport.amqp import Link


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
        assert self._link
        if self._claims:
            self._claims.listen(self._link)
        for shard in range(len(self._queues)):
            self._attach(shard)
        if self._claims:
            self._claims.announce()

    def _attach(self, shard: int) -> None:
        arguments = {"priority": self._claims.mine[shard]} if self._claims else {}
        self._subscribe(self._queues[shard], shard, self._prefetch, **arguments)

    def _read(self, subscription: Subscription, tag: int, properties: Any, body: bytes) -> Delivery:
        return subscription.delivery(tag, properties, body)

    def _tend(self) -> None:
        if self._claims and (lost := self._claims.outranked()):
            held = {each for each in self._subscriptions if each.shard in lost and len(each)}
            self._release(held)
            for subscription in held:
                self._unsubscribe(subscription)
                self._attach(subscription.shard)

    def _drained(self, link: Link) -> bool:
        with link.channel() as channel:
            return not any(channel.call("queue_declare", q, passive=True).message_count for q in self._queues)
