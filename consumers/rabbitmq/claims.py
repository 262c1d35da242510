"""Spreads single-active queues over a group's members.

RabbitMQ gives each queue to the member with the highest priority for it, but only once the present
owner holds nothing. So a newcomer also announces its priorities, and an outranked owner lets go at once.

RabbitMQ 4.2 counts only the active consumer of such a queue. So that members can be counted, each also
subscribes to the group's roll, a queue that stays empty.
"""

import json
import random
from collections import deque

from pika import BasicProperties

from brokerlab.consumers.contract import Member
from brokerlab.transport.amqp import Channel, Connection

_STEP = 2**16


def priorities(shards: int, member: Member | None) -> list[int]:
    if member is None:  # each rank once, so that no member is low on every shard
        return [rank * _STEP + random.randrange(_STEP) for rank in random.sample(range(shards), shards)]
    place, size = member[0] % member[1], member[1]
    return [
        shards * _STEP if shard % size == place else random.Random(f"{place}:{shard}").randrange(_STEP)
        for shard in range(shards)
    ]


class Claims:
    def __init__(self, exchange: str, roll: str, shards: int, member: Member | None) -> None:
        self._exchange, self._roll = exchange, roll
        self.mine = priorities(shards, member)
        self._heard: deque[bytes] = deque()

    def listen(self, connection: Connection) -> None:
        channel = self.channel = connection.channel()
        self._heard.clear()
        channel.call("basic_consume", self._roll, lambda *_: None, auto_ack=True)
        name = f"{self._exchange}::{random.randbytes(6).hex()}"
        channel.call("queue_declare", name, exclusive=True, auto_delete=True)
        channel.call("queue_bind", name, self._exchange)
        channel.call("basic_consume", name, lambda *message: self._heard.append(message[-1]), auto_ack=True)

    def announce(self) -> None:
        channel: Channel = self.channel
        body = json.dumps({"format": 1, "priorities": self.mine}).encode()
        channel.connection.soon(lambda: channel.raw.basic_publish(self._exchange, "", body, BasicProperties()))

    def outranked(self) -> set[int]:
        """The shards that newcomers have claimed since the last call."""
        shards: set[int] = set()
        while self._heard:
            try:
                pairs = enumerate(zip(json.loads(self._heard.popleft())["priorities"], self.mine, strict=True))
                shards |= {shard for shard, (theirs, mine) in pairs if theirs > mine}
            except (ValueError, KeyError, TypeError):  # a stranger's message; the broker still hands over
                continue
        return shards
