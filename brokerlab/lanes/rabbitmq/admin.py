"""The questions and changes that the RabbitMQ lanes put to a cluster."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

from brokerlab.errors import BrokerError
from brokerlab.transport.addresses import AmqpAddress
from brokerlab.transport.amqp import LOCKED, NOT_FOUND, Connection, Refused


class RabbitAdmin:
    """Connects at first use, and again after a loss."""

    def __init__(self, address: AmqpAddress) -> None:
        self.address = address
        self._connection: Connection | None = None
        self._lock = threading.Lock()

    @property
    def connection(self) -> Connection:
        with self._lock:
            if self._connection is None or self._connection.error:
                self._connection = Connection.connect(
                    self.address, self._connection.node + 1 if self._connection else 0
                )
            return self._connection

    def call(self, method: str, *args: Any, **options: Any) -> Any:
        with self.connection.channel() as channel:
            return channel.call(method, *args, **options)

    def find(self, kind: str, name: str) -> Any:
        """The broker's description of a "queue" or an "exchange", or None if there is none."""
        try:
            return self.call(f"{kind}_declare", name, passive=True)
        except Refused as error:
            if error.code != NOT_FOUND:
                raise
        return None

    def ensure_exchange(self, name: str) -> None:
        self.call("exchange_declare", name, "fanout", durable=True)

    def ensure_queue(self, name: str, arguments: Mapping[str, Any], exchange: str | None = None) -> bool:
        """True if the queue is new. One that exists keeps its arguments."""
        new = self.find("queue", name) is None
        if new:
            self.call("queue_declare", name, durable=True, arguments=dict(arguments))
        if exchange:
            self.call("queue_bind", name, exchange, "")
        return new

    @contextlib.contextmanager
    def exclusive(self, name: str, seconds: float = 60) -> Iterator[None]:
        """A lock across the cluster. It ends with the connection if this process dies."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                self.call("queue_declare", name, exclusive=True)
                break
            except Refused as error:
                if error.code not in (LOCKED, NOT_FOUND):  # not found: its last holder is just leaving
                    raise
                if time.monotonic() > deadline:
                    raise BrokerError(f"{self.address}: another process holds {name}") from None
                time.sleep(0.05)
        try:
            yield
        finally:
            with contextlib.suppress(BrokerError):
                self.call("queue_delete", name)

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection = None
