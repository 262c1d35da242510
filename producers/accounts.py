"""One producer's record of who has sends open, and of who has heard of which failure.

A confirmed send takes no lock and leaves nothing behind. An account is freed with its thread, task or handler call.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from brokerlab.producers import process
from brokerlab.producers.contract import CONFIRMED, Done, Receipt, Sender, SendError
from brokerlab.producers.ownership import HandlerSends, PendingSends, current_handler

log = logging.getLogger("brokerlab")

_running_loop: Callable[[], object] = asyncio._get_running_loop  # gives None where get_running_loop would raise


class Batch:
    """Sends of one caller that are waited for together."""

    __slots__ = ("__weakref__", "_accounts", "_handler_call", "_on_receipt", "account", "done", "open")

    def __init__(self, accounts: "Accounts", account: "Account") -> None:
        self._accounts, self._on_receipt = accounts, accounts.on_receipt
        self.account, self._handler_call = account, account.handler_call
        self.open: list[None] = []
        """One item for each send that has not ended: a counter that threads can share without a lock."""
        self.done: Done = self.end if self._on_receipt or self._handler_call else self._end_quickly
        """What the sender is given for each send."""

    def _end_quickly(self, receipt: Receipt) -> None:
        if receipt is CONFIRMED and self.open:
            self.open.pop()
        else:
            self.end(receipt)

    def end(self, receipt: Receipt | None) -> None:
        """None takes back a send that was counted and then not accepted."""
        try:
            if receipt is not None:
                if receipt.outcome != "confirmed":
                    self._accounts.add_failure(self.account, receipt)
                if self._on_receipt:
                    with HandlerSends():  # its own sends are nobody else's, and hear of nobody else's failures
                        self._on_receipt(receipt)
        except Exception:
            log.exception("on_receipt raised")
        finally:
            if self.open:  # it may not be, if Ctrl-C came just as a send was accepted
                self.open.pop()
            if self._handler_call and not self.open:
                self._handler_call.account_settled()


class Account:
    """One caller's dealings with one producer."""

    __slots__ = ("batch", "failed", "flushing", "handler_call", "overheard", "owner_ended")

    def __init__(self, accounts: "Accounts", handler_call: PendingSends | None) -> None:
        self.handler_call = handler_call
        self.batch = Batch(accounts, self)
        """Where new sends are counted."""
        self.failed: list[Receipt] = []
        """Failures that this caller has yet to hear of."""
        self.overheard: list[Receipt] = []
        """Failures that were raised to someone else. They stop no `send`, but this caller's `flush` must not pass."""
        self.flushing = self.owner_ended = False

    def end_of_owner(self, *_: object) -> None:
        self.owner_ended = True
        if self.failed:
            process.call_soon(self.warn)

    def warn(self) -> None:
        """The producer's `close` will raise these failures, but in a server that may be weeks away."""
        if failed := list(self.failed):
            log.warning("a thread or task ended without a flush, and its events were %s", SendError(failed))


class _ThreadWatch:
    """Kept in a thread's local storage, so that it is freed as the thread ends."""

    def __init__(self, account: Account) -> None:
        self._account = account

    def __del__(self) -> None:
        self._account.end_of_owner()


class Accounts:
    def __init__(self, sender: Sender, on_receipt: Done | None) -> None:
        self.sender, self.on_receipt = sender, on_receipt
        self._lock = threading.RLock()
        self._of_thread = threading.local()
        self._of_task: WeakKeyDictionary[Any, Account] = WeakKeyDictionary()
        self._batches: WeakSet[Batch] = WeakSet()  # of threads and tasks
        self._handler_batches: WeakSet[Batch] = WeakSet()
        self._unheard: dict[Account, None] = {}  # those with failures, the oldest first

    def of_caller(self) -> Account:
        """The account of whoever calls this, opened if need be."""
        handler = current_handler.get()
        if handler is not None and handler.active:
            return handler.account_with(self)
        if _running_loop() and (task := asyncio.current_task()):
            if task not in self._of_task:
                self._of_task[task] = self.open()
                task.add_done_callback(self._of_task[task].end_of_owner)
            return self._of_task[task]
        try:
            account: Account = self._of_thread.account
        except AttributeError:
            account = self._of_thread.account = self.open()
            self._of_thread.watch = _ThreadWatch(account)
        return account

    def open(self, handler_call: PendingSends | None = None) -> Account:
        account = Account(self, handler_call)
        with self._lock:
            (self._handler_batches if handler_call else self._batches).add(account.batch)
        return account

    def flush(self) -> list[Receipt]:
        """Wait as `Producer.flush` describes, and return the failures that it must raise."""
        own = self._existing_account()
        if own is None:
            self.wait_for_everyone()
            return self._overhear(lambda account: not account.handler_call)
        own.flushing = True
        try:
            self.wait_for([own.batch, *self._seal(lambda account: account is own or not account.flushing)])
        finally:
            own.flushing = False
        return self.tell_owner(own)

    def wait_for_everyone(self) -> None:
        """Wait for the sends that are open now. One handler call never waits for another's."""
        handler = current_handler.get()
        with self._lock:
            of_handlers = [] if handler and handler.active else list(self._handler_batches)
        self.wait_for([*self._seal(lambda _: True), *of_handlers])

    def wait_for(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            if batch.open:
                self.sender.flush(lambda: not batch.open)  # noqa: B023  (called within this turn of the loop)

    def add_failure(self, account: Account, receipt: Receipt) -> None:
        with self._lock:
            account.failed.append(receipt)
            self._unheard[account] = None
            if account.owner_ended and len(account.failed) == 1:
                process.call_soon(account.warn)

    def tell_owner(self, account: Account) -> list[Receipt]:
        """The account's failures, which count as heard from now on."""
        with self._lock:
            failed = account.overheard + account.failed
            account.overheard, account.failed = [], []
            self._unheard.pop(account, None)
        return failed

    def tell_closer(self) -> list[Receipt]:
        """The caller's own failures, and those that nobody has heard of."""
        own = self._existing_account()
        return (self.tell_owner(own) if own else []) + self.tell_unheard()

    def tell_unheard(self) -> list[Receipt]:
        """The failures that nobody has heard of, or is waiting to hear of."""
        return self._overhear(lambda account: not (account.handler_call and account.handler_call.watched))

    def _existing_account(self) -> Account | None:
        handler = current_handler.get()
        if handler and handler.active:
            return handler.pending.accounts.get(self) if handler.pending else None
        if _running_loop() and (task := asyncio.current_task()):
            return self._of_task.get(task)
        return getattr(self._of_thread, "account", None)

    def _seal(self, chosen: Callable[[Account], bool]) -> list[Batch]:
        """The open batches of those threads and tasks. Later sends go to new ones, and so cannot prolong the wait."""
        with self._lock:
            batches = [batch for batch in self._batches if batch.open and chosen(batch.account)]
            for account in {batch.account for batch in batches}:
                fresh = Batch(self, account)
                self._batches.add(fresh)
                account.batch = fresh
        return batches

    def _overhear(self, chosen: Callable[[Account], bool]) -> list[Receipt]:
        failed: list[Receipt] = []
        with self._lock:
            for account in [each for each in self._unheard if chosen(each)]:
                failed += account.failed
                del self._unheard[account]
                if not account.handler_call:  # a handler call keeps them, as its event must still fail
                    account.overheard += account.failed
                    account.failed = []
        return failed
