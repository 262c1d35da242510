"""The one consume loop."""

import math
import signal
import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager

from brokerlab.consumers.contract import Delivery, Source, SourceListener
from brokerlab.consumers.core.policies import Commit
from brokerlab.consumers.window import Turn, Window
from brokerlab.consumers.work import Work
from brokerlab.errors import InputError

_TICK = 0.05
_TURN_SECONDS = 0.002
_ALONE_SECONDS = 0.02
"""How long a handler that fetches for itself may be away before the pump steps in."""
_IDLE_SECONDS = 0.5
_SUSPECT_AFTER_RETURNS = 2


@contextmanager
def stopping_on_signals(ask: Callable[[], None]) -> Iterator[None]:
    """On the main thread, SIGTERM and Ctrl-C call `ask` in place of ending the process."""
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.getsignal(number) or signal.SIG_DFL for number in numbers}

    def stop(number: int, _: object) -> None:
        ask()
        if number == signal.SIGINT:  # a second Ctrl-C interrupts
            signal.signal(number, before[signal.SIGINT])

    for number in numbers:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Consumer(SourceListener):
    """`run`'s thread handles events, beside `concurrency - 1` others. One more talks to the broker meanwhile,
    so that no handler is too slow for it.
    """

    def __init__(self, source: Source, work: Work, concurrency: int, commit: Commit) -> None:
        self.source = source
        self.work, self._concurrency, self._commit_first = work, concurrency, commit == "unsafe-first"
        judges = work.strikes is not None and work.retry.attempts is not None
        self._window = Window(by_key=concurrency > 1, solo_from=_SUSPECT_AFTER_RETURNS if judges else math.inf)
        self._started = self._stopping = False
        self._talking = threading.Lock()
        self._until_idle = self._may_help = self._helping = False
        self._active_at = self._helped_at = 0.0
        self._errors: list[BaseException] = []

    def run(self, *, until_idle: bool = False) -> None:
        """Handle events until `stop`, SIGTERM or Ctrl-C, or with `until_idle` until none is left.

        It then finishes the work in hand, commits and leaves the group.
        """
        if self._started:
            raise InputError("a consumer runs once: make another")
        self._started, self._until_idle, self._active_at = True, until_idle, time.monotonic()
        threads = [threading.Thread(target=self._pump, name="brokerlab-pump", daemon=True)]
        threads += [
            threading.Thread(target=self._handle, name=f"brokerlab-handler-{number}", daemon=True)
            for number in range(1, self._concurrency)
        ]
        with stopping_on_signals(self.stop):
            for thread in threads:
                thread.start()
            try:
                self._handle()
                for thread in threads:
                    thread.join()
            finally:
                self.stop()
                self.work.close()
        if self._errors:
            raise self._errors[0]

    def stop(self) -> None:
        """Ask `run` to end, from any thread, a handler or a signal handler. It does not wait."""
        self._stopping = self._window.cut_short = True

    def in_hand(self) -> list[Delivery]:
        """What it has fetched and not finished, for any thread."""
        return self._window.held()

    def _handle(self) -> None:
        """A quick handler gets many events for each visit to the window, and a slow one gets one."""
        window, work, source = self._window, self.work, self.source
        most, can_requeue = work.batch or 1, source.can_requeue and not self._commit_first
        try:
            while turn := self._take(most):
                if self._stopping and not self._commit_first:
                    window.close()
                    return window.end(turn, 0)
                began = time.perf_counter()
                work.run(turn, window, can_requeue=can_requeue)
                if not (self._may_help and window.empty and not self._talking.locked()):
                    source.wake()
                if not work.batch:
                    fitting = int(len(turn) * _TURN_SECONDS / (time.perf_counter() - began + 1e-9))
                    most = max(1, min(2 * most, fitting))
        except BaseException as error:
            self._fail(error)

    def _take(self, most: int) -> Turn:
        """A lone handler with nothing to do fetches for itself, which saves two changes of thread for each fetch."""
        if self._may_help and self._window.empty:
            self._helping = True
            with self._talking:
                try:
                    while self._may_help and self._window.empty and not self._stopping:
                        self._exchange()
                finally:
                    self._helping, self._helped_at = False, time.monotonic()
        return self._window.take(most, mixed=bool(self.work.batch))

    def _fail(self, error: BaseException) -> None:
        self._errors.append(error)
        self._stopping = True
        self._window.close()

    def _pump(self) -> None:
        try:
            try:
                self.source.open(self)
                self._may_help = self._concurrency == 1 and not self._commit_first
                self._pump_until_stopped()
            except BaseException as error:
                self._fail(error)
            self._may_help = False
            self._window.close()
            while self._window.busy:
                time.sleep(_TICK)
            with self._talking:
                self._settle()
                self.source.close()
        except BaseException as error:
            self._fail(error)

    def _pump_until_stopped(self) -> None:
        window = self._window
        while True:
            if self._helping or time.monotonic() - self._helped_at < _ALONE_SECONDS:
                time.sleep(_ALONE_SECONDS)
            elif self._commit_first and not window.empty and not self._errors:
                time.sleep(0.002)  # what is in hand is committed, so even a stop must finish it
            else:
                with self._talking:
                    if self._stopping:
                        window.close()
                        if not window.busy:
                            return
                    self._exchange()  # also while stopping, to stay in the group

    def _exchange(self) -> None:
        source = self.source
        self._settle()
        source.commit(wait=False)
        deliveries = source.poll(_TICK)
        if deliveries and not self._stopping:
            self._accept(deliveries)
        if deliveries or not self._window.empty:
            self._active_at = time.monotonic()
        elif self._until_idle and time.monotonic() - self._active_at > _IDLE_SECONDS:
            if source.caught_up():
                self.stop()
            self._active_at = time.monotonic()

    def _accept(self, deliveries: list[Delivery]) -> None:
        if self._commit_first:
            self.source.settle(deliveries, "done")
            self.source.commit(wait=True)
        self._window.add(deliveries)

    def _settle(self) -> None:
        for settlement in self._window.finished:
            if (finished := self._window.collect(settlement)) and not self._commit_first:
                self.source.settle(finished, settlement)

    def release(self, feeds: Collection[Hashable]) -> None:
        self._window.drop(feeds)
        self._window.cut_short |= self._stopping
        self._settle()
