"""Reads one stream for a consumer, within a count of events, a count of bytes and the broker's `consumer_timeout`."""

import time
from collections.abc import Sequence

from brokerlab.consumers.contract import Delivery, Settlement
from brokerlab.consumers.rabbitmq.mailbox import Mailbox
from brokerlab.consumers.rabbitmq.subscription import Subscription
from brokerlab.transport.amqp import Connection
from brokerlab.transport.streams import OFFSET_HEADER

_FIRST_PREFETCH = 4
"""The prefetch until the size of the events is known."""
_ACK_SECONDS = 2.0
"""No delivery stays unacknowledged for much more than twice this."""


class _DroppingMailbox(Mailbox):
    """A stream can be read again, so what does not fit is dropped, with all that follows it."""

    dropping = False

    def put(self, delivery: Delivery, size: int) -> None:
        if self.dropping or self.full:
            self.dropping = True
        else:
            self._arrived += size
            self._ready.append(delivery)


class StreamReader(Subscription):
    """On a stream an ack settles nothing, and only asks for one more message.

    So this can acknowledge all at any time, and subscribe again at the next offset with another prefetch. The events
    that the consumer still holds are then carried over, and take their room from the new prefetch.
    """

    def __init__(
        self, connection: Connection, stream: str, shard: int, offset: int, window: int, byte_limit: int
    ) -> None:
        self.last: Delivery | None = None
        """The newest event that was collected."""
        self._window, self._box = window, _DroppingMailbox(byte_limit)
        self._carried: dict[int, int] = {}
        self._carried_bytes = 0
        self._paused = False
        self._check_at, self._newest_at_check = time.monotonic() + _ACK_SECONDS, 0
        super().__init__(connection, stream, shard, min(window, _FIRST_PREFETCH), {OFFSET_HEADER: offset}, self._box)

    def collect(self) -> list[Delivery]:
        if deliveries := super().collect():
            self.last = deliveries[-1]
        if self.last and self._must_restart():
            self._restart(self.last.properties.headers[OFFSET_HEADER] + 1)
        return deliveries

    def settle(self, tags: Sequence[int], settlement: Settlement) -> None:
        if carried := self._carried:
            fresh = [tag for tag in tags if tag not in carried]
            size = sum([carried.pop(tag, 0) for tag in tags])
            self._carried_bytes -= size
            self.mailbox.free(size)
            tags = fresh
        super().settle(tags, settlement)

    def _room(self) -> int:
        return max(0, min(self._window - len(self._carried), self.fitting(self._carried_bytes)))

    def _must_restart(self) -> bool:
        if (now := time.monotonic()) > self._check_at:
            overdue = self._paused or any(tag <= self._newest_at_check for tag in self._open)
            self._check_at, self._newest_at_check = now + _ACK_SECONDS, max(self._open, default=0)
            if overdue:
                return True
        room = self._room()
        if self._paused:
            return room > 0
        return (self._box.dropping and not self._box.has_mail) or not self.prefetch / 2 <= room < 2 * self.prefetch

    def _restart(self, offset: int) -> None:
        """With no room it subscribes all the same and drops what comes, to hear if the stream is deleted."""
        self.channel.call("basic_cancel", self._tag)
        self.channel.connection.soon(lambda: self.channel.raw.basic_ack(0, multiple=True))
        self.mailbox.free(sum(len(each.body or b"") for each in self.mailbox.take()))
        self._carried |= self._open
        self._carried_bytes += sum(self._open.values())
        self._open, self._done, self._requeue = {}, [], []
        room = self._room()
        self._paused = self._box.dropping = not room
        self.prefetch, self._arguments = room or 1, {OFFSET_HEADER: offset}
        self._consume()
