"""Decides where a stream group goes on in a shard, when the broker has lost its position or the stream."""

import logging
import time
import zlib

from brokerlab.consumers.rabbitmq import checkpoints
from brokerlab.consumers.rabbitmq.checkpoints import Checkpoint, ShardNames
from brokerlab.errors import Unreachable
from brokerlab.transport import streams
from brokerlab.transport.amqp import Connection
from brokerlab.transport.amqp_messages import record_of, sent_at
from brokerlab.transport.record import Record

_LOOKS = 4

log = logging.getLogger("brokerlab")


def landmark(record: Record) -> str:
    """An event's offset and a checksum. A stream that holds another event there is not the same stream."""
    properties = record.properties
    content = repr((properties.message_id, sent_at(properties), record.key, (record.body or b"")[:1024]))
    return f"{properties.headers[streams.OFFSET_HEADER]}:{zlib.crc32(content.encode()):08x}"


def recover(connection: Connection, names: ShardNames, shard: int, found: Checkpoint) -> Checkpoint:
    """What was `found` in the position queue or, if that has lost it, the copy that was posted for onlookers."""
    if found != Checkpoint():
        return found
    copy = checkpoints.read_copies(connection, names.shown, {shard}).get(shard)
    if copy is None or copy.offset:
        log.warning(
            "the queue %s has lost the group's position, as by a policy's TTL or delivery limit, or a deletion; "
            "the group goes on from %s, and events may repeat",
            names.checkpoints,
            f"the last copy of it, offset {copy.offset}" if copy else "the start",
        )
    return Checkpoint(offset=copy.offset) if copy else found


def resume_point(connection: Connection, names: ShardNames, shard: int, found: Checkpoint) -> Checkpoint:
    checkpoint = recover(connection, names, shard, found)
    if not _was_replaced(connection, names.stream, checkpoint):
        return checkpoint
    log.warning(
        "the stream %s no longer holds what the group has read, so it was deleted and made again, or cut back; "
        "the group reads it from the start",
        names.stream,
    )
    return Checkpoint(checkpoint.epoch + 1)


def _was_replaced(connection: Connection, stream: str, checkpoint: Checkpoint) -> bool:
    last_read = int(checkpoint.landmark.partition(":")[0]) if checkpoint.landmark else -1
    reached = max(checkpoint.offset, last_read + 1)
    if reached and _ends_before(connection, stream, reached):
        return True
    there = streams.read(connection, stream, last_read, last_read + 1) if checkpoint.landmark else ()
    return any(landmark(record_of(properties, body)) != checkpoint.landmark for _, properties, body in there)


def _ends_before(connection: Connection, stream: str, offset: int) -> bool:
    """A reader sees its own node's replica, which may be catching up. The message count is the leader's."""
    for _ in range(_LOOKS):
        (end,) = streams.end_offsets(connection, [stream])
        if end >= offset:
            return False
        time.sleep(0.2)
    with connection.channel() as channel:
        count = channel.call("queue_declare", stream, passive=True).message_count
    if count > end - streams.first_offsets(connection, [stream])[0]:
        raise Unreachable(f"the replica of the stream {stream} at {connection.host} is behind")
    return True
