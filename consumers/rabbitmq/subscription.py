"""One AMQP consumer on a channel of its own, with its acknowledgements batched."""

import contextlib
import time
from collections.abc import Sequence
from itertools import chain
from typing import Any

from brokerlab.consumers.contract import Delivery, Settlement
from brokerlab.errors import BrokerError
from brokerlab.transport.amqp import Connection
from brokerlab.transport.amqp_messages import unpack

_GATHER_SECONDS = 0.025


class Subscription:
    def __init__(
        self,
        connection: Connection,
        queue: str,
        shard: int,
        prefetch: int,
        arguments: dict[str, Any],
        *,
        automatic: bool,
    ) -> None:
        self.queue, self.shard, self.prefetch, self._automatic = queue, shard, prefetch, automatic
        self.closed = False
        self.mail: list[Delivery] = []
        self._changed_at, self._ack_at = 0, 0.0
        self._arguments = arguments
        self._open: set[int] = set()
        self._done: list[int] = []
        self._requeue: list[int] = []
        self._single_active = "x-priority" in arguments
        self.channel = connection.channel()
        self._consume()

    def __len__(self) -> int:
        """How many deliveries are unsettled."""
        return len(self._open)

    @property
    def saturated(self) -> bool:
        """The broker has sent all that it may."""
        return len(self._open) + len(self._done) + len(self._requeue) >= self.prefetch

    @property
    def may_change(self) -> bool:
        """It holds nothing from under an earlier prefetch, so changes cannot make it hold more and more."""
        return min(chain(self._open, self._done, self._requeue), default=self._changed_at + 1) > self._changed_at

    def change_prefetch(self, prefetch: int) -> None:
        """Only while saturated: it takes a new consumer, and pika hands back what still comes for the old one."""
        old, self.prefetch, self._changed_at = self._tag, prefetch, max(chain(self._open, self._done, self._requeue))
        self._consume()  # first: an auto-delete queue would go with its last consumer
        self.channel.call("basic_cancel", old)

    def collect(self) -> list[Delivery]:
        deliveries = self.mail[:]
        del self.mail[: len(deliveries)]
        self._open.update([each.token for each in deliveries])
        return deliveries

    def settle(self, tags: Sequence[int], settlement: Settlement) -> None:
        self._open.difference_update(tags)
        if not self._automatic:
            (self._done if settlement == "done" else self._requeue).extend(tags)

    @property
    def due(self) -> bool:
        """Each ack is a write to a quorum queue's log, so they gather for a moment while the prefetch has room."""
        return bool(self._requeue) or len(self._done) >= min(100, self.prefetch / 4) or time.monotonic() >= self._ack_at

    def acknowledge(self) -> None:
        """Send the settlements: one frame for the unbroken run, and one each for those beyond it."""
        if not self._done and not self._requeue:
            return
        self._ack_at = time.monotonic() + _GATHER_SECONDS
        oldest = min(self._open, default=float("inf"))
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

        self.channel.connection.soon(send)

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

    def _consume(self) -> None:
        mail = self.mail

        def arrive(_: object, method: Any, properties: Any, body: bytes) -> None:
            identity, key, content, headers = unpack(properties, body)
            returns = headers.get("x-delivery-count", 0)
            returns = returns if isinstance(returns, int) else 0
            tag = method.delivery_tag
            mail.append(
                Delivery(identity, key, content, headers.items(), self.shard, properties, None, self, tag, returns)
            )

        self.channel.call("basic_qos", prefetch_count=self.prefetch)
        options = {"auto_ack": self._automatic, "arguments": self._arguments}
        self._tag = self.channel.call("basic_consume", self.queue, arrive, **options).consumer_tag
