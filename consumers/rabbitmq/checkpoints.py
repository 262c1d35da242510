"""A stream group's position in one shard, kept as messages in a single-active quorum queue.

The queue's active consumer owns the shard. It may hold several checkpoints, and the greatest counts.
None is acknowledged until a greater or equal one has come back from the queue, so no crash loses the position.
"""

import json
import os
import queue
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace

from pika import BasicProperties

from brokerlab.errors import BrokerError, Unreachable
from brokerlab.transport import streams
from brokerlab.transport.amqp import REQUEST_SECONDS, Channel, Connection
from brokerlab.transport.amqp_messages import PERSISTENT

FORMAT = 1
RENEW_SECONDS = 10.0
"""An owner writes its checkpoint at least this often."""
_SILENCE_SECONDS = 0.5


@dataclass(frozen=True, order=True)
class Checkpoint:
    epoch: int = 0
    """Raised by each rewind, which is the only way back."""
    offset: int = 0
    """The next offset to read."""
    serial: int = 0
    note: str = ""
    nonce: str = field(default="", compare=False)
    """Lets the writer know its own message when it comes back."""

    def stamped(self) -> "Checkpoint":
        return replace(self, nonce=os.urandom(8).hex())

    @classmethod
    def parse(cls, body: bytes) -> "Checkpoint":
        try:
            fields = json.loads(body)
            version = fields.pop("format")
            if version == FORMAT:
                return cls(**fields)
        except (ValueError, KeyError, TypeError, AttributeError):
            return cls()  # a stranger's message
        raise BrokerError(f"a stream checkpoint has format {version}, which needs a newer brokerlab")


def write(channel: Channel, name: str, checkpoint: Checkpoint) -> None:
    body = json.dumps({"format": FORMAT, **asdict(checkpoint)}).encode()
    if not channel.publish("", name, body, BasicProperties(delivery_mode=PERSISTENT)):
        raise BrokerError(f"the checkpoint queue {name} is gone")


def show(channel: Channel, stream: str, shard: int, offset: int) -> None:
    """Only a shard's owner sees its checkpoint, so it posts a copy for onlookers, without waiting for a confirm."""
    channel.connection.soon(lambda: channel.raw.basic_publish("", stream, _copy(shard, offset), BasicProperties()))


def post(channel: Channel, stream: str, shard: int, offset: int) -> None:
    """A confirmed copy, for a shard that has no owner to post another."""
    channel.publish("", stream, _copy(shard, offset), BasicProperties(delivery_mode=PERSISTENT))


def _copy(shard: int, offset: int) -> bytes:
    return json.dumps({"format": FORMAT, "shard": shard, "offset": offset}).encode()


def read_shown(connection: Connection, stream: str, shards: int) -> list[int] | None:
    """Each shard's latest copy, or None if one has none. It reads back only as far as it must."""
    (end,) = streams.end_offsets(connection, [stream])
    latest: dict[int, int] = {}
    span = 4 * shards
    while not latest.keys() >= set(range(shards)):
        if not end:
            return None
        start = max(0, end - span)
        copies = (json.loads(body) for _, _, body in streams.read(connection, stream, start, end))
        latest = {copy["shard"]: copy["offset"] for copy in copies} | latest
        end, span = start, 4 * span
    return [latest[shard] for shard in range(shards)]


def read_stopped(connection: Connection, name: str, members: Callable[[], int]) -> Checkpoint | None:
    """The position of a stopped group, or None if it is running.

    It takes the queue for a moment, as a member would, so it is not for onlookers.
    """
    with connection.channel() as channel:
        if channel.call("queue_declare", name, passive=True).consumer_count:
            return None
        bodies: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()
        channel.call("basic_consume", name, lambda _, method, __, body: bodies.put((method.delivery_tag, body)))
        probe, best = Checkpoint().stamped(), Checkpoint()
        write(channel, name, probe)
        deadline = time.monotonic() + REQUEST_SECONDS
        while time.monotonic() < deadline:
            try:
                tag, body = bodies.get(timeout=_SILENCE_SECONDS)
            except queue.Empty:
                if members():  # one has just joined, and the probe goes to it
                    return None
                continue
            if (found := Checkpoint.parse(body)).nonce == probe.nonce:
                connection.soon(lambda tag=tag: channel.raw.basic_ack(tag))  # type: ignore[misc]
                return best
            best = max(best, found)
        raise Unreachable(f"the checkpoint queue {name} did not answer")
