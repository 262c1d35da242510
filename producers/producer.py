"""The producer: the same on every lane."""

import logging
from collections import deque
from typing import Any, Self

from brokerlab.errors import InputError
from brokerlab.producers.contract import BufferFull, Done, Receipt, Sender, SendError
from brokerlab.producers.packing import Packer, UserHeaders

log = logging.getLogger("brokerlab")


class Producer:
    """Sends are pipelined. No failure is silent: the next `send`, `flush` or `close` raises SendError."""

    def __init__(self, sender: Sender, packer: Packer, on_receipt: Done | None = None) -> None:
        self._sender, self._packer, self._on_receipt = sender, packer, on_receipt
        self._failed: deque[Receipt] = deque()
        self._closed, self._on_end = False, self._done

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close()

    def send(
        self,
        value: Any,
        *,
        key: str | None = None,
        id: str | None = None,
        headers: UserHeaders | None = None,
        priority: int | None = None,
        wait: bool = True,
    ) -> str:
        """Accept an event and return its id. The broker has not confirmed it yet.

        While the buffer is full this waits, or raises BufferFull if `wait` is false.
        Whenever it raises, this event was not accepted.
        """
        if self._closed:
            raise InputError("the producer is closed")
        record = self._packer.pack(value, key, id, headers, priority)
        while True:
            if self._failed:
                self._raise_failures()
            if self._sender.offer(record, self._on_end):
                return record.id or ""
            if not wait:
                raise BufferFull("the send buffer is full")
            self._sender.wait()

    def flush(self) -> None:
        """Return once the broker has confirmed every accepted event, or raise SendError for the rest."""
        if not self._closed:
            self._sender.flush()
        self._raise_failures()

    def close(self) -> None:
        """Flush, then let go of the connection."""
        if not self._closed:
            self._closed = True
            try:
                self._sender.flush()
            finally:
                self._sender.close()
        self._raise_failures()

    def _done(self, receipt: Receipt) -> None:
        if receipt.outcome != "confirmed":
            self._failed.append(receipt)
        if self._on_receipt:
            try:
                self._on_receipt(receipt)
            except Exception:
                log.exception("on_receipt raised")

    def _raise_failures(self) -> None:
        failed = []
        while self._failed:
            try:
                failed.append(self._failed.popleft())
            except IndexError:  # another thread took it, and reports it
                break
        if failed:
            raise SendError(failed)
