"""What producers need from the process: a thread for callbacks, and word of a fork."""

import logging
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

log = logging.getLogger("brokerlab")


class _CallbackThread:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._calls: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._started = threading.Lock()

    def start(self) -> None:
        if self._started.acquire(blocking=False):
            threading.Thread(target=self._run, name="brokerlab-callbacks", daemon=True).start()

    def call_soon(self, call: Callable[[], object]) -> None:
        """Run `call` on a thread that holds no lock. This never blocks, so it is safe under any lock."""
        self._calls.put(call)

    def _run(self) -> None:
        while True:
            try:
                self._calls.get()()
            except Exception:
                log.exception("a callback for ended sends raised")


def in_forked_child(action: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=action)


_callbacks = _CallbackThread()
start_callback_thread, call_soon = _callbacks.start, _callbacks.call_soon
in_forked_child(_callbacks.reset)
