"""Tells a consumer with the wrong codec from an event that is broken."""

import threading
import time
from collections.abc import Callable

from brokerlab.consumers.contract import Delivery
from brokerlab.errors import InputError
from brokerlab.schemas.sniffing import likely_format

ENOUGH_EVENTS = 10
_WAIT_SECONDS = 1.0
"""How long an undecodable event waits for the ones behind it to be fetched, while nothing has decoded yet."""


class CodecCheck:
    """One event that decodes proves the codec, for good. Until then, ten that do not disprove it."""

    def __init__(self, decode: Callable[[Delivery], object], in_hand: Callable[[], list[Delivery]]) -> None:
        self.proven = False
        self._decode, self._in_hand = decode, in_hand
        self._undecodable: dict[Delivery, float] = {}  # and when that was found
        self._surveyed_at = 0.0
        self._lock = threading.Lock()

    def blames(self, delivery: Delivery, error: Exception) -> bool:
        """Whether this undecodable event is itself at fault. False means that it is too early to say.

        Raises InputError if the codec is.
        """
        with self._lock:
            now = time.monotonic()
            waited = now - self._undecodable.setdefault(delivery, now) >= _WAIT_SECONDS
            if not self.proven and (waited or now - self._surveyed_at > _WAIT_SECONDS / 20):
                self._survey(now)
            if self.proven:
                self._undecodable.clear()
                return True
            if waited and len(self._undecodable) >= ENOUGH_EVENTS:
                bodies = [each.body or b"" for each in self._undecodable]
                raise InputError(
                    f"none of the {len(bodies):,} events fetched can be decoded ({error}), "
                    f"so they are left as they are; {likely_format(bodies[:100])}"
                )
            return waited

    def _survey(self, now: float) -> None:
        for each in self._in_hand():
            if each.body is not None and each not in self._undecodable:
                try:
                    self._decode(each)
                except Exception:
                    self._undecodable[each] = now
                else:
                    self.proven = True
                    break
        self._surveyed_at = time.monotonic()
