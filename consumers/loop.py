"""The one consume loop."""

import math
import signal
import threading
import time
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager

from brokerlab.consumers.contract import Delivery, Source
from brokerlab.consumers.policies import Commit
from brokerlab.consumers.window import Window
from brokerlab.consumers.work import Work
from brokerlab.errors import InputError

_TICK = 0.05
_IDLE_SECONDS = 0.5
_SUSPECT_AFTER_RETURNS = 2


class Consumer:
    """One thread talks to the broker, so that no handler is too slow for it. `run`'s thread handles events,
    beside `concurrency - 1` others.
    """

    def __init__(self, source: Source, work: Work, concurrency: int, commit: Commit) -> None:
        self.source = source
        self.work, self._concurrency, self._commit_first = work, concurrency, commit == "unsafe-first"
        judges = work.strikes is not None and work.retry.attempts is not None
        self._window = Window(by_key=concurrency > 1, solo_from=_SUSPECT_AFTER_RETURNS if judges else math.inf)
        self._started = self._stopping = False
        self._errors: list[BaseException] = []

    def run(self, *, until_idle: bool = False) -> None:
        """Handle events until `stop`, SIGTERM or Ctrl-C, or with `until_idle` until none is left.

        It then finishes the work in hand, commits and leaves the group.
        """
        if self._started:
            raise InputError("a consumer runs once: make another")
        self._started = True
        threads = [threading.Thread(target=self._pump, args=[until_idle], name="brokerlab-pump", daemon=True)]
        threads += [
            threading.Thread(target=self._handle, name=f"brokerlab-handler-{number}", daemon=True)
            for number in range(1, self._concurrency)
        ]
        with self._stopping_on_signals():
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
        self._stopping = True

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.getsignal(number) or signal.SIG_DFL for number in numbers}

        def stop(number: int, _: object) -> None:
            self.stop()
            if number == signal.SIGINT:  # a second Ctrl-C interrupts the handler
                signal.signal(number, before[signal.SIGINT])

        for number in numbers:
            signal.signal(number, stop)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _handle(self) -> None:
        window, work, source = self._window, self.work, self.source
        most, can_requeue = work.batch or 1, source.can_requeue and not self._commit_first
        while tasks := window.take(most):
            if self._stopping and not self._commit_first:
                window.close()
                return window.put_back(tasks)
            try:
                work.run(tasks, window, can_requeue=can_requeue)
            except BaseException as error:
                self._fail(error)
                return window.put_back(tasks)
            source.wake()

    def _fail(self, error: BaseException) -> None:
        self._errors.append(error)
        self._stopping = True
        self._window.close()

    def _pump(self, until_idle: bool) -> None:
        try:
            try:
                self.source.open(self._release)
                self._pump_until_stopped(until_idle)
            except BaseException as error:
                self._fail(error)
            self._window.close()
            while self._window.busy:
                time.sleep(_TICK)
            self._settle()
            self.source.close()
        except BaseException as error:
            self._fail(error)

    def _pump_until_stopped(self, until_idle: bool) -> None:
        window, source = self._window, self.source
        active = time.monotonic()
        while True:
            self._settle()
            source.commit(wait=False)
            if self._commit_first and not window.empty and not self._errors:
                time.sleep(0.002)  # what is in hand is committed, so even a stop must finish it
                continue
            if self._stopping:
                window.close()
                if not window.busy:
                    return
            deliveries = source.poll(_TICK)  # also while stopping, to stay in the group
            if deliveries and not self._stopping:
                self._accept(deliveries)
            if deliveries or not window.empty:
                active = time.monotonic()
            elif until_idle and time.monotonic() - active > _IDLE_SECONDS:
                if source.caught_up():
                    self.stop()
                active = time.monotonic()

    def _accept(self, deliveries: list[Delivery]) -> None:
        if self._commit_first:
            for delivery in deliveries:
                self.source.settle(delivery, "done")
            self.source.commit(wait=True)
        self._window.add(deliveries)

    def _settle(self) -> None:
        finished = self._window.collect()
        if not self._commit_first:
            settle = self.source.settle
            for delivery, settlement in finished:
                settle(delivery, settlement)

    def _release(self, feeds: Collection[Hashable]) -> None:
        self._window.drop(feeds)
        self._settle()
