"""A member of a group that reads RabbitMQ streams. AMQP 0-9-1 has no such groups: checkpoints.py adds them."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from brokerlab.consumers.contract import READ_AHEAD_BYTES, Delivery, Settlement, by_feed
from brokerlab.consumers.core.offsets import OffsetTracker
from brokerlab.consumers.rabbitmq import checkpoints, resuming
from brokerlab.consumers.rabbitmq.checkpoints import Checkpoint, ShardNames
from brokerlab.consumers.rabbitmq.claims import Claims
from brokerlab.consumers.rabbitmq.source import AmqpSource
from brokerlab.consumers.rabbitmq.stream_reader import StreamReader
from brokerlab.consumers.rabbitmq.subscription import Subscription
from brokerlab.errors import BrokerError
from brokerlab.transport.addresses import AmqpAddress
from brokerlab.transport.amqp import NOT_FOUND, Connection, Refused
from brokerlab.transport.streams import OFFSET_HEADER, end_offsets, first_offsets, message_count

COMMIT_SECONDS = 0.2
_ECHO_SECONDS = 5.0
"""A checkpoint that does not come back in this time went unsent because another member outranks this one."""
_CLAIM_SECONDS = 2.0
"""How long a newcomer's claim counts. It can be heard before the checkpoint that makes this member the owner."""
_REDRIVE_PREFETCH = 100

log = logging.getLogger("brokerlab")


@dataclass
class _Shard:
    number: int
    tokens: Subscription
    best: Checkpoint = field(default_factory=Checkpoint)
    held: list[int] = field(default_factory=list)
    awaited: str | None = None
    written_at: float = field(default_factory=time.monotonic)
    claimed_until: float = 0.0
    progress: OffsetTracker | None = None
    """Set while this member owns the shard."""
    reader: StreamReader | None = None
    readers: list[Subscription] = field(default_factory=list)
    """That reader, and the one of the redriven events."""
    expected: int | None = None
    """The offset that should come next. None for a group that has no position, and starts wherever the stream does."""
    doubt: resuming.Doubt | None = None
    """Set while the shard is this member's, and it cannot tell yet whether the stream is the one that was read."""


class StreamSource(AmqpSource):
    can_requeue = False

    def __init__(
        self,
        address: AmqpAddress,
        repair: Callable[[], None],
        topic: str,
        names: Sequence[ShardNames],
        prefetch: int,
        claims: Claims,
    ) -> None:
        super().__init__(address, repair)
        self._topic, self._names, self._prefetch, self._claims = topic, names, prefetch, claims
        self._byte_limit = READ_AHEAD_BYTES // len(names)
        self._shards: dict[int, _Shard] = {}
        self._holding_since: float | None = None
        self._copy_returned = False

    def set_holding(self, since: float | None) -> None:
        self._holding_since = since
        for number in self.shards():
            self._show(self._shards[number])

    def settle(self, deliveries: Sequence[Delivery], settlement: Settlement) -> None:
        super().settle(deliveries, settlement)  # on a stream this only makes room for more
        for reader, run in by_feed(deliveries):
            if (progress := self._shards[reader.shard].progress) is not None:
                progress.settle([each.offset for each in run if each.offset is not None])

    def commit(self, *, wait: bool) -> None:
        super().commit(wait=False)
        if wait:
            for subscription in self._subscriptions:
                subscription.acknowledge()
            for shard in self._shards.values():
                self._save(shard)

    def shards(self) -> frozenset[int]:
        owned = (number for number, shard in self._shards.items() if shard.progress is not None)
        return frozenset(owned if self._connection else ())

    def close(self) -> None:
        self.commit(wait=True)
        for shard in self._shards.values():  # readers first: the tokens pass the shard on
            for reader in shard.readers:
                if not reader.closed:
                    self._unsubscribe(reader)
        super().close()

    def _join(self) -> None:
        assert self._connection
        self._shards = {}
        self._claims.listen(self._connection)
        self._copy_returned, channel = False, self._claims.channel
        self._connection.soon(lambda: channel.raw.add_on_return_callback(self._on_copy_returned))
        for number in range(len(self._names)):
            self._stand_by(number)
            self._knock(self._shards[number])
        self._claims.announce()

    def _on_copy_returned(self, *_: object) -> None:
        self._copy_returned = True

    def _stand_by(self, number: int) -> None:
        name, priority = self._names[number].checkpoints, self._claims.mine[number]
        self._shards[number] = _Shard(number, self._subscribe(name, number, 0, self._byte_limit, priority))

    def _knock(self, shard: _Shard) -> None:
        """Write a blank checkpoint. Without a message in the queue, nobody would learn that they own the shard."""
        checkpoints.write(shard.tokens.channel, self._names[shard.number].checkpoints, Checkpoint())
        shard.written_at = time.monotonic()

    def _sift(self, subscription: Subscription, arrivals: list[Delivery]) -> list[Delivery]:
        shard = self._shards[subscription.shard]
        if subscription is shard.tokens:
            for each in arrivals:
                self._take_token(shard, each.token, Checkpoint.parse(each.body or b"", each.properties.headers))
            return []
        for delivery in arrivals:
            delivery.returns = 0
        if subscription is not shard.reader or (progress := shard.progress) is None:
            return arrivals
        offsets = []
        for delivery in arrivals:
            delivery.offset = offset = delivery.properties.headers[OFFSET_HEADER]
            delivery.id = delivery.id or f"{self._topic}:{shard.number}:{offset}"
            offsets.append(offset)
        if offsets[0] == shard.expected and progress.deliver_all(offsets):
            shard.expected = offsets[-1] + 1
            return arrivals
        deliveries = []
        for offset, delivery in zip(offsets, arrivals, strict=True):
            self._report_gap(shard, progress, offset)
            shard.expected = offset + 1
            if progress.deliver(offset):
                deliveries.append(delivery)
            else:
                subscription.settle([delivery.token], "done")
        return deliveries

    def _report_gap(self, shard: _Shard, progress: OffsetTracker, offset: int) -> None:
        """Only a gap before the stream's first event is retention. The broker's own bookkeeping takes offsets too.

        It takes one at the start of each segment, so the count is one too high for each further segment removed.
        """
        assert self._connection
        if shard.expected is not None and offset - 1 > shard.expected:
            (first,) = first_offsets(self._connection, [self._names[shard.number].stream], [offset + 1])
            if count := progress.unfinished(shard.expected, max(shard.expected, min(first, offset) - 1)):
                self._listener.skipped(shard.number, count)

    def _take_token(self, shard: _Shard, tag: int, token: Checkpoint) -> None:
        shard.best = max(shard.best, token)
        if token.nonce == shard.awaited:  # every earlier checkpoint has now been seen
            shard.awaited = None
            if token >= shard.best:
                shard.tokens.settle(shard.held, "done")
                shard.held.clear()
            if shard.progress is None:
                self._own(shard)
        elif shard.progress is None and shard.awaited is None:
            self._write(shard, shard.best)
        shard.held.append(tag)

    def _own(self, shard: _Shard) -> None:
        assert self._connection
        names, number, found = self._names[shard.number], shard.number, shard.best
        shard.best = resuming.recover(self._connection, names, number, found)
        shard.doubt = shard.doubt or resuming.Doubt()
        if (start := resuming.resume_point(self._connection, names.stream, shard.best, shard.doubt)) is None:
            return
        shard.best, shard.doubt = start, None
        shard.expected = None if start == Checkpoint() else start.offset
        shard.progress = OffsetTracker(start.offset, start.note)
        if start == found:
            self._show(shard)
        else:
            self._write(shard, start)
        shard.reader = StreamReader(
            self._connection, names.stream, number, start.offset, self._prefetch, self._byte_limit
        )
        self._subscriptions.add(shard.reader)
        shard.readers = [shard.reader, self._subscribe(names.redrive, number, _REDRIVE_PREFETCH, self._byte_limit, 0)]

    def _show(self, shard: _Shard) -> None:
        shown = self._names[shard.number].shown
        checkpoints.show(self._claims.channel, shown, shard.number, shard.best.offset, self._holding_since)

    def _write(self, shard: _Shard, checkpoint: Checkpoint) -> None:
        stamped = checkpoint.stamped()
        if shard.reader is not None and shard.reader.last:
            stamped = replace(stamped, landmark=resuming.landmark(shard.reader.last))
        checkpoints.write(shard.tokens.channel, self._names[shard.number].checkpoints, stamped)
        shard.best, shard.awaited, shard.written_at = max(shard.best, stamped), stamped.nonce, time.monotonic()
        if shard.progress is not None:  # until then, a greater checkpoint may be on its way
            self._show(shard)

    def _news(self, shard: _Shard) -> Checkpoint | None:
        """The position, if it differs from the last one stored."""
        best = shard.best
        now = shard.progress.checkpoint() if shard.progress is not None else None
        if now is None or now == (best.offset, best.note):
            return None
        epoch = best.epoch + (now[0] < best.offset)  # a stream that was made anew starts again from 0
        return Checkpoint(epoch, now[0], best.serial + 1, now[1])

    def _save(self, shard: _Shard) -> None:
        try:
            if not shard.tokens.closed and (news := self._news(shard)):
                self._write(shard, news)
        except BrokerError as error:
            log.warning("%s; events may repeat", error)

    def _tend(self) -> None:
        if self._copy_returned:
            raise Refused(f"the stream {self._names[0].shown} is gone", NOT_FOUND)
        now = time.monotonic()
        for number in self._claims.outranked():
            self._shards[number].claimed_until = now + _CLAIM_SECONDS
        leaving = {number for number, shard in self._shards.items() if shard.held and now < shard.claimed_until}
        for number, shard in self._shards.items():
            age = time.monotonic() - shard.written_at
            if shard.awaited:
                if age > _ECHO_SECONDS and not shard.tokens.mailbox.has_mail:
                    leaving.add(number)
            elif shard.progress is not None and age > COMMIT_SECONDS and number not in leaving:
                if news := self._news(shard):
                    self._write(shard, news)
                elif age > checkpoints.RENEW_SECONDS:
                    self._write(shard, shard.best)
            elif shard.doubt and shard.doubt.due and number not in leaving:  # its echo brings the next look
                self._write(shard, shard.best)
            elif shard.progress is None and age > checkpoints.RENEW_SECONDS:  # a TTL may have emptied the queue
                self._knock(shard)
        if leaving:
            self._listener.release({reader for number in leaving for reader in self._shards[number].readers})
        for number in leaving:
            shard = self._shards[number]
            self._save(shard)
            for subscription in (*shard.readers, shard.tokens):
                self._unsubscribe(subscription)
            self._stand_by(number)

    def _drained(self, connection: Connection) -> bool:
        """The whole group is done: another member's shard may yet come here."""
        empty = {number for number, shard in self._shards.items() if shard.doubt and shard.doubt.stays_empty}
        if any(shard.progress is None and shard.held and n not in empty for n, shard in self._shards.items()):
            return False  # it is on its way
        with connection.channel() as channel:
            if any(channel.call("queue_declare", each.redrive, passive=True).message_count for each in self._names):
                return False
        owned = ((n, shard.progress) for n, shard in self._shards.items() if shard.progress is not None)
        positions = {number: (progress.checkpoint() or (0,))[0] for number, progress in owned}
        positions |= dict.fromkeys(empty, 0)
        if len(positions) < len(self._names):
            if (shown := checkpoints.read_shown(connection, self._names[0].shown, len(self._names))) is None:
                return False
            positions = {number: copy.offset for number, copy in enumerate(shown)} | positions
        ends = end_offsets(connection, [each.stream for each in self._names])
        if any(positions[number] < end for number, end in enumerate(ends)):
            return False
        # The leader's count shows a replica that is behind. It may include a last entry that is the broker's own.
        return all(positions[n] + 1 >= message_count(connection, each.stream) for n, each in enumerate(self._names))
