"""Sends records to one Kafka topic."""

import threading
import time
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from brokerlab.producers.contract import BUFFER_BYTES, CONFIRMED, Done, Limits, Receipt
from brokerlab.transport.addresses import KafkaAddress
from brokerlab.transport.kafka import DENIED, open_client, translate, wire_headers
from brokerlab.transport.record import Record

_POLL_SECONDS = 0.001
_PERMANENT = DENIED | {
    KafkaError._UNKNOWN_PARTITION,
    KafkaError._UNKNOWN_TOPIC,
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_TIMESTAMP,
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.TOPIC_EXCEPTION,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
}


class KafkaSender:
    def __init__(
        self, address: KafkaAddress, topic: str, limits: Limits, defaults: Mapping[str, Any] | None = None
    ) -> None:
        self._address, self._topic = address, topic
        settings = {
            "enable.idempotence": True,  # implies acks=all, and keeps retries in order
            "partitioner": "murmur2_random",  # as the Java client does
            "linger.ms": 5,  # less floods a replicated topic with small requests
            "request.timeout.ms": 9000,
            "queue.buffering.max.messages": limits.buffer,
            "queue.buffering.max.kbytes": max(BUFFER_BYTES, 2 * limits.size) // 1024,
            "message.timeout.ms": max(10, round(limits.timeout * 1000)),
            "message.max.bytes": limits.size + 10_000,
            "topic.metadata.propagation.max.ms": 5000,
            "allow.auto.create.topics": False,
            **(defaults or {}),
        }
        fixed = {"delivery.report.only.error": False}
        self._client: Producer = open_client(Producer, address, settings, fixed)
        self._client.poll(0)
        self._poll_at, self._reporter = 0.0, self._report
        self._detailed, self._closed = limits.detailed_confirms, threading.Event()
        self._poller = threading.Thread(target=self._keep_polling, name="brokerlab-sender", daemon=True)
        self._poller.start()

    def _keep_polling(self) -> None:
        while not self._closed.wait(0.005):
            if time.monotonic() > self._poll_at + 0.005:
                self._client.poll(0)

    def offer(self, record: Record, done: Done) -> bool:
        report = MethodType(self._reporter, (record.id, done))  # as a partial, at a third of the cost
        try:
            if (now := time.monotonic()) > self._poll_at:
                self._poll_at = now + _POLL_SECONDS
                self._client.poll(0)
            shard = -1 if record.shard is None else record.shard
            self._client.produce(self._topic, record.body, record.key, shard, report, None, 0, wire_headers(record))
        except BufferError:
            return False
        except KafkaException as error:
            if error.args[0].code() not in _PERMANENT:
                raise translate(self._address, "send", error.args[0]) from None
            report(error.args[0], None)
        return True

    def _report(self, send: tuple[str | None, Done], error: KafkaError | None, message: Message | None) -> None:
        identity, done = send
        if error is not None:
            refused = error.code() in _PERMANENT
            reason = f"{self._address}, topic {self._topic}: {error.str()}"
            done(Receipt(identity, "refused" if refused else "unknown", None, reason, refused))
        elif not self._detailed:
            done(CONFIRMED)
        elif message is not None:
            done(Receipt(identity, "confirmed", message.partition()))

    def wait(self) -> None:
        self._client.poll(0.05)

    def flush(self, enough: Callable[[], bool] = bool) -> None:
        while not enough() and self._client.flush(0.005):  # in steps, so that Ctrl-C is heard
            pass

    def close(self) -> None:
        self._closed.set()
        self._poller.join()
        self._client.purge()
        self._client.flush(1)
        self._client.close()
