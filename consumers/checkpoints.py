"""A stream group's position in one shard, kept as messages in a single-active quorum queue.

The queue's active consumer owns the shard. It may hold several checkpoints, and the greatest counts.
None is acknowledged until a greater or equal one has come back from the queue, so no crash loses the position.
"""

import json
import os
import queue
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime, timedelta

from pika import BasicProperties

from brokerlab.errors import BrokerError, Unreachable
from brokerlab.transport import streams
from brokerlab.transport.amqp import REQUEST_SECONDS, Channel, Link
from brokerlab.transport.amqp_messages import PERSISTENT

FORMAT = 1
RENEW_SECONDS = 10.0
"""An owner writes its checkpoint at least this often."""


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


def show(channel: Channel, stream: str, shard: int, checkpoint: Checkpoint) -> None:
    """Only a shard's owner sees its checkpoint, so it posts a copy for onlookers. Nothing relies on the copy."""
    body = json.dumps({"format": FORMAT, "shard": shard, "offset": checkpoint.offset}).encode()
    channel.link.soon(lambda: channel.raw.basic_publish("", stream, body, BasicProperties()))


def read_shown(link: Link, stream: str) -> dict[int, int]:
    """The latest offset that each shard's owner has posted of late."""
    since = datetime.now(UTC) - timedelta(seconds=3 * RENEW_SECONDS)
    copies = (
        json.loads(body) for _, _, body in streams.read(link, stream, since, *streams.end_offsets(link, [stream]))
    )
    return {copy["shard"]: copy["offset"] for copy in copies}


def read_stopped(link: Link, name: str) -> Checkpoint | None:
    """The position of a stopped group, or None if it is running."""
    with link.channel() as channel:
        if channel.call("queue_declare", name, passive=True).consumer_count:
            return None
        bodies: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()
        channel.call("basic_consume", name, lambda _, method, __, body: bodies.put((method.delivery_tag, body)))
        probe, best = Checkpoint().stamped(), Checkpoint()
        write(channel, name, probe)
        try:
            while True:
                tag, body = bodies.get(timeout=REQUEST_SECONDS)
                if (found := Checkpoint.parse(body)).nonce == probe.nonce:
                    link.soon(lambda tag=tag: channel.raw.basic_ack(tag))  # type: ignore[misc]
                    return best
                best = max(best, found)
        except queue.Empty:
            raise Unreachable(f"the checkpoint queue {name} did not answer") from None
