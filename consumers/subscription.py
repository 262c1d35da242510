"""One AMQP consumer on a channel of its own, with its acknowledgements batched."""

import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any

from brokerlab.consumers.contract import Delivery, Settlement
from brokerlab.errors import BrokerError
from brokerlab.transport.amqp import Link
from brokerlab.transport.amqp_messages import identify

Arrival = tuple["Subscription", int, Any, bytes]
"""A subscription, and a message's delivery tag, properties and body."""


class Subscription:
    def __init__(
        self,
        link: Link,
        queue: str,
        shard: int,
        arrive: Callable[[Arrival], None],
        prefetch: int,
        arguments: dict[str, Any],
        *,
        automatic: bool,
    ) -> None:
        self.queue, self.shard, self._automatic = queue, shard, automatic
        self.closed = False
        self._open: set[int] = set()
        self._done: list[int] = []
        self._requeue: list[int] = []
        self._order: deque[int] = deque()  # delivered tags; settled ones leave lazily
        self._single_active = "x-priority" in arguments
        self.channel = link.channel()
        self.channel.call("basic_qos", prefetch_count=prefetch)
        self._tag = self.channel.call(
            "basic_consume",
            queue,
            lambda _, method, properties, body: arrive((self, method.delivery_tag, properties, body)),
            auto_ack=automatic,
            arguments=arguments,
        ).consumer_tag

    def __len__(self) -> int:
        """How many deliveries are unsettled."""
        return len(self._open)

    def delivery(self, tag: int, properties: Any, body: bytes) -> Delivery:
        self._open.add(tag)
        self._order.append(tag)
        identity, key, headers = identify(properties)
        returns = (properties.headers or {}).get("x-delivery-count", 0)
        returns = returns if isinstance(returns, int) else 0
        return Delivery(identity, key, body, headers, self.shard, properties, None, self, tag, returns)

    def settle(self, tag: int, settlement: Settlement) -> None:
        self._open.remove(tag)
        if not self._automatic:
            (self._done if settlement == "done" else self._requeue).append(tag)

    def acknowledge(self) -> None:
        """Send the settlements: one frame for the unbroken run, and one each for those beyond it."""
        if not self._done and not self._requeue:
            return
        order = self._order
        while order and order[0] not in self._open:
            order.popleft()
        if len(order) > 4 * len(self._open) + 1000:
            order = self._order = deque(sorted(self._open))
        oldest = order[0] if order else float("inf")
        done, requeue, self._done, self._requeue = self._done, self._requeue, [], []
        raw = self.channel.raw

        def send() -> None:
            for tag in requeue:
                raw.basic_reject(tag, requeue=True)  # from RabbitMQ 4.3 a nack would not be counted
            if run := max((tag for tag in done if tag < oldest), default=0):
                raw.basic_ack(run, multiple=True)
            for tag in done:
                if tag > oldest:
                    raw.basic_ack(tag)

        self.channel.link.soon(send)

    def close(self) -> None:
        """Send the settlements and give the rest back.

        A busy channel holds acks for a quorum queue back, and drops them if it closes. A cancel sends
        them. A single-active queue must not be cancelled, so there a spare consumer makes a round trip
        through the queue instead, after which the channel is no longer busy.
        """
        self.closed = True
        self.acknowledge()
        with contextlib.suppress(BrokerError):
            tag = self._tag
            if self._single_active:
                spare = {"x-priority": -1}
                tag = self.channel.call("basic_consume", self.queue, lambda *_: None, arguments=spare).consumer_tag
            self.channel.call("basic_cancel", tag)
        self.channel.close()
