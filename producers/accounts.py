"""One producer's record of who has sends open, and of who has heard of which failure.

A confirmed send takes no lock and leaves nothing behind. An account is freed with its thread, task or handler call.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from brokerlab.producers.contract import Done, Receipt, Sender
from brokerlab.producers.ownership import PendingSends, current_handler

log = logging.getLogger("brokerlab")

_running_loop: Callable[[], object] = asyncio._get_running_loop  # gives None where get_running_loop would raise


class Batch:
    """Sends of one caller that are waited for together."""

    __slots__ = ("__weakref__", "_accounts", "_on_receipt", "account", "open")

    def __init__(self, accounts: "Accounts", account: "Account") -> None:
        self._accounts, self._on_receipt, self.account = accounts, accounts.on_receipt, account
        self.open: list[None] = []
        """One item for each send that has not ended: a counter that threads can share without a lock."""

    def end(self, receipt: Receipt) -> None:
        """The `Done` of each send."""
        if receipt.outcome != "confirmed":
            self._accounts.add_failure(self.account, receipt)
        try:
            if self._on_receipt:
                self._on_receipt(receipt)
        except Exception:
            log.exception("on_receipt raised")
        finally:
            self.count_one_less()

    def count_one_less(self) -> None:
        del self.open[-1:]
        if not self.open and self.account.handler_call:
            self.account.handler_call.account_settled()


class Account:
    """One caller's dealings with one producer."""

    __slots__ = ("batch", "failed", "flushing", "handler_call", "overheard")

    def __init__(self, accounts: "Accounts", handler_call: PendingSends | None) -> None:
        self.handler_call = handler_call
        self.batch = Batch(accounts, self)
        """Where new sends are counted."""
        self.failed: list[Receipt] = []
        """Failures that this caller has yet to hear of."""
        self.overheard: list[Receipt] = []
        """Failures that were raised to someone else. They stop no `send`, but this caller's `flush` must not pass."""
        self.flushing = False


class Accounts:
    def __init__(self, sender: Sender, on_receipt: Done | None) -> None:
        self.sender, self.on_receipt = sender, on_receipt
        self._lock = threading.RLock()
        self._of_thread = threading.local()
        self._of_task: WeakKeyDictionary[Any, Account] = WeakKeyDictionary()
        self._batches: WeakSet[Batch] = WeakSet()  # of threads and tasks
        self._unheard: dict[Account, None] = {}  # those with failures, the oldest first

    def of_caller(self) -> Account:
        """The account of whoever calls this, opened if need be."""
        handler = current_handler.get()
        if handler and handler.active:
            return handler.account_with(self)
        if _running_loop() and (task := asyncio.current_task()):
            return self._of_task.get(task) or self._of_task.setdefault(task, self.open())
        try:
            account: Account = self._of_thread.account
        except AttributeError:
            account = self._of_thread.account = self.open()
        return account

    def open(self, handler_call: PendingSends | None = None) -> Account:
        account = Account(self, handler_call)
        if not handler_call:
            with self._lock:
                self._batches.add(account.batch)
        return account

    def flush(self) -> list[Receipt]:
        """Wait as `Producer.flush` describes, and return the failures that it must raise."""
        own = self._existing_account()
        if own is None:
            self.wait_for(self._seal(lambda _: True))
            return self._overhear(lambda account: not account.handler_call)
        own.flushing = True
        try:
            if own.handler_call:
                self.wait_for([own.batch])
            else:
                self.wait_for(self._seal(lambda account: account is own or not account.flushing))
        finally:
            own.flushing = False
        return self.tell_owner(own)

    def wait_for(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            if batch.open:
                self.sender.flush(lambda: not batch.open)  # noqa: B023  (called within this turn of the loop)

    def add_failure(self, account: Account, receipt: Receipt) -> None:
        with self._lock:
            account.failed.append(receipt)
            self._unheard[account] = None

    def tell_owner(self, account: Account) -> list[Receipt]:
        """The account's failures, which count as heard from now on."""
        with self._lock:
            failed = account.overheard + account.failed
            account.overheard, account.failed = [], []
            self._unheard.pop(account, None)
        return failed

    def tell_closer(self) -> list[Receipt]:
        """The caller's own failures, and those that nobody has heard of or is waiting to hear of."""
        own = self._existing_account()
        failed = self.tell_owner(own) if own else []
        return failed + self._overhear(lambda account: not (account.handler_call and account.handler_call.watched))

    def _existing_account(self) -> Account | None:
        handler = current_handler.get()
        if handler and handler.active:
            return handler.pending.accounts.get(self) if handler.pending else None
        if _running_loop() and (task := asyncio.current_task()):
            return self._of_task.get(task)
        return getattr(self._of_thread, "account", None)

    def _seal(self, chosen: Callable[[Account], bool]) -> list[Batch]:
        """The open batches of those accounts. Later sends go to new ones, so a busy caller cannot prolong the wait."""
        with self._lock:
            batches = [batch for batch in self._batches if batch.open and chosen(batch.account)]
            for account in {batch.account for batch in batches}:
                account.batch = Batch(self, account)
                self._batches.add(account.batch)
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
