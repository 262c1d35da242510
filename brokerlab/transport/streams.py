"""Reads a RabbitMQ stream without joining a group. Reading changes nothing."""

import queue
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from datetime import datetime
from functools import partial
from typing import Any

from brokerlab.errors import Unreachable
from brokerlab.transport.amqp import REQUEST_SECONDS, Channel, Connection, Refused

OFFSET_HEADER = "x-stream-offset"
_EMPTY_AFTER_SECONDS = 0.5
_PREFETCH = 200


def end_offsets(connection: Connection, streams: Sequence[str]) -> list[int]:
    """The offset that each stream's next message will get.

    AMQP cannot ask, and a stream's message count lags by seconds. So this reads each stream's last chunk,
    and takes one that stays silent, with a count of zero, to be empty.
    """
    ends = [0] * len(streams)

    def note(index: int, _: object, __: object, properties: Any, ___: object) -> None:
        ends[index] = properties.headers[OFFSET_HEADER] + 1

    with ExitStack() as stack:

        def listen(index: int) -> Channel:
            return stack.enter_context(_subscribe(connection, streams[index], "last", 2**16 - 1, partial(note, index)))

        channels = [listen(index) for index in range(len(streams))]
        started = time.monotonic()
        for index, stream in enumerate(streams):
            since = started
            while not ends[index]:
                if time.monotonic() - since > _EMPTY_AFTER_SECONDS:
                    if not channels[index].call("queue_declare", stream, passive=True).message_count:
                        break
                    if time.monotonic() - started > REQUEST_SECONDS:
                        raise Unreachable(f"the stream {stream} did not answer")
                    channels[index].close()  # a reader that came just as the first chunk did is placed after it
                    channels[index], since = listen(index), time.monotonic()
                time.sleep(0.005)
            channels[index].barrier()  # the rest of the chunk comes first
    return ends


def read(
    connection: Connection, stream: str, start: int | datetime, end: int
) -> Generator[tuple[int, Any, bytes], None, None]:
    """Each message's offset, properties and body, up to `end`. A time may start early, by a chunk."""
    if not end or (isinstance(start, int) and start >= end):
        return
    arrivals: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
    with _subscribe(connection, stream, start, _PREFETCH, lambda *message: arrivals.put(message)) as channel:
        offset = -1
        while offset + 1 < end:
            try:
                _, method, properties, body = arrivals.get(timeout=REQUEST_SECONDS if isinstance(start, int) else 2)
            except queue.Empty:
                if offset < 0 and not isinstance(start, int) and not channel.error:
                    return  # the time is later than every message
                raise channel.error or Unreachable(f"the stream {stream} stopped answering") from None
            offset = properties.headers[OFFSET_HEADER]
            _grant(channel, method.delivery_tag)
            if offset < end:
                yield offset, properties, body


def _subscribe(
    connection: Connection, stream: str, start: object, prefetch: int, arrive: Callable[..., None]
) -> Channel:
    """A node that has just started refuses until its replica of the stream runs."""
    deadline = time.monotonic() + REQUEST_SECONDS
    while True:
        channel = connection.channel()
        try:
            channel.call("basic_qos", prefetch_count=prefetch)
            channel.call("basic_consume", stream, arrive, arguments={OFFSET_HEADER: start})
        except Refused as error:
            if "running replica" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.2)
        else:
            return channel


def _grant(channel: Channel, tag: int) -> None:
    if tag % (_PREFETCH // 2) == 0:
        channel.connection.soon(lambda: channel.raw.basic_ack(tag, multiple=True))
