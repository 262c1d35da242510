"""What happens to a task once it starts: decode, handle, and then finish, retry or dead-letter."""

import inspect
import logging
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from brokerlab.consumers.contract import DeadLetterWriter, Delivery, DoNotRetry, Failure, Message, Strikes
from brokerlab.consumers.policies import Retry
from brokerlab.consumers.window import Task, Window
from brokerlab.errors import BrokerError, InputError, Undecodable, Unreachable
from brokerlab.schemas.codecs import Codec
from brokerlab.transport.record import FORMAT, FORMAT_HEADER, text

Handler = Callable[[Any], object]
"""Takes a Message, or a list of them in the batch form."""

log = logging.getLogger("brokerlab")


def require_plain(handler: object) -> None:
    """Calling a coroutine or generator function does no work, and every event would count as handled."""
    if not callable(handler):
        raise InputError(f"the handler must be a function, not {type(handler).__name__}")
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(is_lazy(handler) or is_lazy(type(handler).__call__) for is_lazy in lazy):
        raise InputError("the handler must be a plain function: not async, and with no yield")


@dataclass
class Work:
    topic: str
    group: str
    handler: Handler
    batch: int | None
    codec: Codec
    retry: Retry
    dead_letters: DeadLetterWriter
    strikes: Strikes | None

    def run(self, tasks: list[Task], window: Window, *, can_requeue: bool) -> None:
        """Always hands the tasks back to the window, finished or not, unless it raises."""
        task = tasks[0]
        if task.solo and not task.failure:
            task.failure = self._accuse(task.delivery)
        if not task.failure:
            error = self._attempt(tasks)
            if task.solo:
                self._acquit(task.delivery)
            if error is None:
                return window.finish(tasks, "done")
            if len(tasks) > 1:  # find the guilty one, and count no attempt against the others
                for each in tasks:
                    each.unbatched = True
                return window.put_back(tasks)
            hopeless = isinstance(error, Undecodable | DoNotRetry)
            if self.retry.attempts is None or (task.attempt < self.retry.attempts and not hopeless):
                log.info("event %r failed attempt %d: %r", task.delivery.id, task.attempt, error)
                if self.retry.unsafe_requeue and can_requeue:
                    return window.finish(tasks, "retry")
                delay = self.retry.wait_after(task.attempt)
                task.attempt, task.unbatched = task.attempt + 1, True
                return window.put_back(tasks, delay)
            task.failure = _describe(error, task.attempt)
        return self._bury(task, task.failure, window)

    def close(self) -> None:
        self.dead_letters.close()
        if self.strikes:
            self.strikes.close()

    def _attempt(self, tasks: list[Task]) -> Exception | None:
        try:
            if self.batch:
                result = self.handler([self._message(task) for task in tasks])
            else:
                result = self.handler(self._message(tasks[0]))
        except Exception as error:
            return error
        if result is not None and inspect.iscoroutine(result):
            result.close()
            raise InputError("the handler returned a coroutine, so its work was not done")
        return None

    def _message(self, task: Task) -> Message:
        delivery = task.delivery
        headers = dict(delivery.headers)
        if headers and text(version := headers.get(FORMAT_HEADER, FORMAT)) != FORMAT:
            raise Undecodable(f"the event has format {text(version)!r}, which needs a newer brokerlab")
        try:
            key = None if delivery.key is None else delivery.key.decode()
        except UnicodeDecodeError:
            raise Undecodable("the key is not UTF-8") from None
        value = self.codec.decode(delivery.body or b"")
        shard = delivery.shard or 0
        return Message(delivery.id, key, value, self.group, task.attempt, self.topic, shard, delivery.offset, headers)

    def _accuse(self, delivery: Delivery) -> Failure | None:
        if delivery.last_chance:
            why = f"came back unsettled {delivery.returns} times, and the broker would drop it next"
            return Failure("brokerlab.DeliveryLimit", why, "", delivery.returns)
        try:
            crashes = self.strikes.add(delivery) if self.strikes else 0
        except BrokerError as error:
            log.warning("cannot count the crashes of event %r: %s", delivery.id, error)
            return None
        if crashes < self.retry.crashes:
            return None
        return Failure("brokerlab.ProcessDied", f"the process died {crashes} times while handling it", "", crashes)

    def _acquit(self, delivery: Delivery) -> None:
        try:
            if self.strikes:
                self.strikes.clear(delivery)
        except BrokerError as error:
            log.warning("cannot clear the crash count of event %r: %s", delivery.id, error)

    def _bury(self, task: Task, failure: Failure, window: Window) -> None:
        try:
            self.dead_letters.write(task.delivery, failure)
        except Unreachable as error:
            log.warning("event %r stays uncommitted until its dead letter is written: %s", task.delivery.id, error)
            task.unbatched = True
            return window.put_back([task], 1.0)
        log.warning("event %r is a dead letter: %s: %r", task.delivery.id, failure.error_type, failure.message)
        if task.solo:
            self._acquit(task.delivery)
        return window.finish([task], "done")


def _describe(error: Exception, attempts: int) -> Failure:
    kind = type(error)
    name = kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"
    try:
        message = str(error)
    except Exception:
        message = "(the error could not be printed)"
    trace = "".join(traceback.format_exception(error))
    return Failure(name, _clean(message[:2000]), _clean(trace[-8000:]), attempts)


def _clean(message: str) -> str:
    return message.encode(errors="backslashreplace").decode()
