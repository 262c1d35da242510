"""The deliveries that a consumer holds, and which of them may start now."""

import heapq
import itertools
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Collection, Hashable, Sequence
from operator import attrgetter

from brokerlab.consumers.contract import Delivery, Settlement, Trouble, by_feed

HEED_SECONDS = 0.2
"""The longest that the main thread may sleep. Only it runs signal handlers, and a signal does not always wake it."""

Turn = list[Delivery]
"""What one thread has taken. No other thread runs its strands until it ends."""


class Window:
    """The deliveries of one strand run one after another, in order. Safe to share between threads.

    A strand is a key when `by_key`, and otherwise a whole feed.
    """

    def __init__(self, *, by_key: bool, solo_from: float) -> None:
        self._by_key, self._solo_from = by_key, solo_from
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        self._rest = threading.Condition(self._lock)
        self._strands: dict[Hashable, deque[Delivery]] = {}  # each is ready, resting or running
        self._ready: deque[Hashable] = deque()
        self._resting: list[tuple[float, int, Hashable]] = []
        self._running: dict[int, Turn] = {}
        self._leaving: Collection[Hashable] = ()
        self._suspects: Counter[Hashable] = Counter()
        self._tiebreak = itertools.count()
        self._solo = self._closed = False
        self.finished: dict[Settlement, list[Delivery]] = {"done": [], "retry": []}
        """A turn appends each delivery as it ends, with no lock."""
        self.cut_short = False
        """While this is set, a turn ends after its present delivery."""

    @property
    def empty(self) -> bool:
        return not self._strands

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def held(self) -> list[Delivery]:
        with self._lock:
            return [*itertools.chain(*self._running.values(), *self._strands.values())]

    def add(self, deliveries: Sequence[Delivery]) -> None:
        with self._lock:
            if self._solo_from < math.inf and (self._suspects or any(map(attrgetter("returns"), deliveries))):
                for delivery in deliveries:
                    self._judge(delivery)
            runs = ((self._strand(each), (each,)) for each in deliveries) if self._by_key else by_feed(deliveries)
            for strand, run in runs:
                if strand in self._strands:
                    self._strands[strand].extend(run)
                else:
                    self._strands[strand] = deque(run)
                    self._ready.append(strand)
            self._work.notify(len(self._ready))

    def take(self, most: int, *, mixed: bool = False) -> Turn:
        """Wait for deliveries that may start: of one strand, or if `mixed` of several. None once it is closed."""
        with self._lock:
            while not self._closed:
                rest = self._wake_rested() if self._resting else None
                if self._ready and not self._solo and (turn := self._pick(most, mixed)):
                    self._running[id(turn)] = turn
                    if self._ready or self._resting:
                        self._work.notify()
                    return turn
                if threading.current_thread() is threading.main_thread():
                    rest = min(rest or HEED_SECONDS, HEED_SECONDS)
                self._work.wait(rest)
            return []

    def end(self, turn: Turn, finished: int, delay: float = 0) -> None:
        """What is not among the first `finished` returns to the front of its strand, which rests for `delay` seconds.

        The caller's thread goes on to `take`, which wakes others if there is more to do.
        """
        with self._lock:
            del self._running[id(turn)]
            self._solo = False
            for delivery in reversed(turn[finished:]):
                if delivery.feed not in self._leaving:
                    self._strands[self._strand(delivery)].appendleft(delivery)
            first = self._strand(turn[0])
            for strand in (first,) if first == self._strand(turn[-1]) else dict.fromkeys(map(self._strand, turn)):
                if not self._strands[strand]:
                    del self._strands[strand]
                elif delay:
                    heapq.heappush(self._resting, (time.monotonic() + delay, next(self._tiebreak), strand))
                else:
                    self._ready.append(strand)
            if self._leaving:
                self._rest.notify()

    def collect(self, settlement: Settlement) -> list[Delivery]:
        """For one thread only."""
        finished = self.finished[settlement]
        collected = finished[:]
        del finished[: len(collected)]
        return collected

    def drop(self, feeds: Collection[Hashable]) -> None:
        """Forget the unstarted deliveries of these feeds, and wait until their started ones have ended."""
        with self._lock:
            self._leaving, self.cut_short = feeds, True
            for feed in feeds:
                self._suspects.pop(feed, None)
            running = {self._strand(each) for turn in self._running.values() for each in turn}
            for strand, queue in list(self._strands.items()):
                kept = self._strands[strand] = deque(each for each in queue if each.feed not in feeds)
                if not kept and strand not in running:
                    del self._strands[strand]
            self._ready = deque(strand for strand in self._ready if strand in self._strands)
            self._resting = sorted(entry for entry in self._resting if entry[2] in self._strands)
            self._work.notify()
            self._rest.wait_for(lambda: all(e.feed not in feeds for turn in self._running.values() for e in turn))
            self._leaving, self.cut_short = (), self._closed

    def close(self) -> None:
        """Start nothing more."""
        with self._lock:
            self._closed = self.cut_short = True
            self._work.notify_all()

    def _strand(self, delivery: Delivery) -> Hashable:
        if not self._by_key:
            return delivery.feed
        return delivery if delivery.key is None else delivery.key

    def _judge(self, delivery: Delivery) -> None:
        """An event that kills its process ends up near the front of what comes back. Running alone is slow,
        and orderly restarts return events too, so the part that runs alone starts small and grows with each return.
        """
        if delivery.returns < self._solo_from:
            self._suspects.pop(delivery.feed, None)
            return
        self._suspects[delivery.feed] += 1
        if delivery.last_chance or self._suspects[delivery.feed] <= 4 ** min(delivery.returns, 10):
            delivery.trouble = Trouble(solo=True)

    def _pick(self, most: int, mixed: bool) -> Turn:
        queue = self._strands[self._ready[0]]
        if trouble := queue[0].trouble:
            if trouble.solo and self._running:
                return []
            self._solo = trouble.solo
            self._ready.popleft()
            return [queue.popleft()]
        turn: Turn = []
        while queue and not queue[0].trouble:
            self._ready.popleft()
            for _ in range(min(most - len(turn), len(queue))):
                if queue[0].trouble:
                    break
                turn.append(queue.popleft())
            if not (mixed and self._ready and len(turn) < most):
                break
            queue = self._strands[self._ready[0]]
        return turn

    def _wake_rested(self) -> float | None:
        """Make due strands ready, and return the seconds until the next is due."""
        now = time.monotonic()
        while self._resting and self._resting[0][0] <= now:
            self._ready.append(heapq.heappop(self._resting)[2])
        return self._resting[0][0] - now if self._resting else None
