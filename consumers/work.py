"""What happens to a delivery once it starts: decode, handle, and then finish, retry or dead-letter."""

import inspect
import logging
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from brokerlab.consumers.contract import (
    CrashCounter,
    DeadLetterWriter,
    Delivery,
    DoNotRetry,
    Failure,
    Message,
    Settlement,
    Trouble,
    TryLater,
)
from brokerlab.consumers.core.policies import Retry
from brokerlab.consumers.window import Turn, Window
from brokerlab.errors import BrokerError, InputError, Undecodable, Unreachable
from brokerlab.schemas.codecs import Codec
from brokerlab.transport.record import FORMAT, FORMAT_HEADER, text

Handler = Callable[[Any], object]
"""Takes a Message, or a list of them in the batch form."""
Outcome = Settlement | float
"""How a delivery ended, or the seconds until its next try."""

_LATER_SECONDS = 1.0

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
    strikes: CrashCounter | None

    def run(self, turn: Turn, window: Window, *, can_requeue: bool) -> None:
        """Always ends the turn. If it raises, it has closed the window."""
        done = window.finished["done"].append
        finished, delay = 0, 0.0
        try:
            if trouble := turn[0].trouble:
                outcome = self._troubled(turn[0], trouble, can_requeue)
            elif self.batch:
                if (error := self._attempt(turn)) is None:
                    window.finished["done"].extend(turn)
                    finished = len(turn)
                    return
                if len(turn) > 1:  # find the guilty one, and count no attempt against the others
                    for each in turn:
                        each.trouble = Trouble()
                    return
                outcome = self._failed(turn[0], error, can_requeue)
            else:
                handler, message = self.handler, self._message
                for delivery in turn:
                    try:
                        result = handler(message(delivery))
                    except Exception as raised:
                        error = raised
                        break
                    if result is not None:
                        refuse_coroutine(result)
                    done(delivery)
                    finished += 1
                    if window.cut_short:
                        return
                else:
                    return
                outcome = self._failed(delivery, error, can_requeue)
            if isinstance(outcome, str):
                window.finished[outcome].append(turn[finished])
                finished += 1
            else:
                delay = outcome
        except BaseException:
            window.close()
            raise
        finally:
            window.end(turn, finished, delay)

    def close(self) -> None:
        self.dead_letters.close()
        if self.strikes:
            self.strikes.close()

    def _troubled(self, delivery: Delivery, trouble: Trouble, can_requeue: bool) -> Outcome:
        if trouble.solo and not trouble.failure:
            trouble.failure = self._accuse(delivery)
        if trouble.failure:
            return self._bury(delivery, trouble, trouble.failure)
        error = self._attempt([delivery], trouble.attempt)
        if trouble.solo:
            self._acquit(delivery)
        return "done" if error is None else self._failed(delivery, error, can_requeue)

    def _failed(self, delivery: Delivery, error: Exception, can_requeue: bool) -> Outcome:
        trouble = delivery.trouble = delivery.trouble or Trouble()
        if isinstance(error, TryLater):
            return _LATER_SECONDS
        hopeless = isinstance(error, Undecodable | DoNotRetry)
        if self.retry.attempts is None or (trouble.attempt < self.retry.attempts and not hopeless):
            log.info("event %r failed attempt %d: %r", delivery.id, trouble.attempt, error)
            if self.retry.unsafe_requeue and can_requeue:
                return "retry"
            trouble.attempt += 1
            return self.retry.wait_after(trouble.attempt - 1)
        trouble.failure = _describe(error, trouble.attempt)
        return self._bury(delivery, trouble, trouble.failure)

    def _attempt(self, turn: Turn, attempt: int = 1) -> Exception | None:
        try:
            messages = [self._message(each, attempt) for each in turn]
            result = self.handler(messages if self.batch else messages[0])
        except Exception as error:
            return error
        refuse_coroutine(result)
        return None

    def _message(self, delivery: Delivery, attempt: int = 1) -> Message:
        headers = dict(delivery.headers) if delivery.headers else {}
        if FORMAT_HEADER in headers and (version := text(headers[FORMAT_HEADER])) != FORMAT:
            raise Undecodable(f"the event has format {version!r}, which needs a newer brokerlab")
        try:
            key = None if delivery.key is None else delivery.key.decode()
        except UnicodeDecodeError:
            raise Undecodable("the key is not UTF-8") from None
        value = self.codec.decode(delivery.body or b"")
        shard = delivery.shard or 0
        return Message(delivery.id, key, value, self.group, attempt, self.topic, shard, delivery.offset, headers)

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

    def _bury(self, delivery: Delivery, trouble: Trouble, failure: Failure) -> Outcome:
        try:
            self.dead_letters.write(delivery, failure)
        except Unreachable as error:
            log.warning("event %r stays uncommitted until its dead letter is written: %s", delivery.id, error)
            return _LATER_SECONDS
        log.warning("event %r is a dead letter: %s: %r", delivery.id, failure.error_type, failure.message)
        if trouble.solo:
            self._acquit(delivery)
        return "done"


def refuse_coroutine(result: object) -> None:
    if inspect.iscoroutine(result):
        result.close()
        raise InputError("the handler returned a coroutine, so its work was not done")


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
