"""The producer: the same on every lane."""

from typing import Any, Self

from brokerlab.errors import InputError
from brokerlab.producers import process
from brokerlab.producers.accounts import Accounts
from brokerlab.producers.contract import BufferFull, Done, Receipt, Sender, SendError
from brokerlab.producers.packing import Packer, UserHeaders


class Producer:
    """Sends are pipelined. No failure is silent: the next `send`, `flush` or `close` raises SendError."""

    def __init__(self, sender: Sender, packer: Packer, on_receipt: Done | None = None) -> None:
        self._sender, self._packer, self._closed = sender, packer, False
        self._accounts = Accounts(sender, on_receipt)
        process.start_callback_thread()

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
        account = self._accounts.of_caller()
        while True:
            if account.failed:
                _raise(self._accounts.tell_owner(account))
            batch = account.batch
            batch.open.append(None)
            accepted = False
            try:
                accepted = self._sender.offer(record, batch.end)
            finally:
                if not accepted:
                    batch.count_one_less()
            if accepted:
                return record.id or ""
            if not wait:
                raise BufferFull("the send buffer is full")
            self._sender.wait()

    def flush(self) -> None:
        """Return once the broker has confirmed the caller's events, or raise SendError for the rest."""
        _raise(self._accounts.flush())

    def close(self) -> None:
        """Flush, then let go of the connection."""
        if not self._closed:
            self._closed = True
            try:
                self._sender.flush()
            finally:
                self._sender.close()
        _raise(self._accounts.tell_closer())


def _raise(failed: list[Receipt]) -> None:
    if failed:
        raise SendError(failed)
