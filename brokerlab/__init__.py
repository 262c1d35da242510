"""Producers and consumers for Kafka and RabbitMQ, and a lab that tests them on real brokers."""

import importlib
from typing import TYPE_CHECKING, Any

from brokerlab.consumers.contract import DoNotRetry, Message
from brokerlab.consumers.dead_letters import DeadLetter
from brokerlab.consumers.inbox import Inbox
from brokerlab.consumers.loop import Consumer
from brokerlab.consumers.policies import Retry
from brokerlab.errors import BrokerError, BrokerlabError, InputError, Undecodable, Unreachable
from brokerlab.lanes.topic import Topic
from brokerlab.producers.contract import BufferFull, Receipt, SendError
from brokerlab.producers.outbox import Outbox
from brokerlab.producers.producer import Producer
from brokerlab.schemas.avro import AvroCodec
from brokerlab.schemas.codecs import BytesCodec, JsonCodec
from brokerlab.schemas.orders import OrderEvent, order_codec

if TYPE_CHECKING:
    from brokerlab.benchmarking import bench
    from brokerlab.comparison import compare
    from brokerlab.trials.expectation import Expect
    from brokerlab.trials.roles import Kill
    from brokerlab.trials.scenario import Scenario

_LAB = {
    "bench": "benchmarking",
    "compare": "comparison",
    "Expect": "trials.expectation",
    "Kill": "trials.roles",
    "Scenario": "trials.scenario",
}

__all__ = [
    "AvroCodec",
    "BrokerError",
    "BrokerlabError",
    "BufferFull",
    "BytesCodec",
    "Consumer",
    "DeadLetter",
    "DoNotRetry",
    "Expect",
    "Inbox",
    "InputError",
    "JsonCodec",
    "Kill",
    "Message",
    "OrderEvent",
    "Outbox",
    "Producer",
    "Receipt",
    "Retry",
    "Scenario",
    "SendError",
    "Topic",
    "Undecodable",
    "Unreachable",
    "bench",
    "compare",
    "order_codec",
]


def __getattr__(name: str) -> Any:
    """The lab loads on demand: a service that only sends and handles never pays for it."""
    if name in _LAB:
        return getattr(importlib.import_module(f"brokerlab.{_LAB[name]}"), name)
    raise AttributeError(f"module 'brokerlab' has no attribute {name!r}")
