"""The deliveries that a consumer holds, and which of them may start now."""

import heapq
import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass

from brokerlab.consumers.contract import Delivery, Failure, Settlement


@dataclass(slots=True, eq=False)
class Task:
    delivery: Delivery
    strand: Hashable
    """Tasks of one strand run one after another, in order."""
    solo: bool
    """Nothing else may run beside it, so that a crash can be pinned on it."""
    unbatched: bool = False
    attempt: int = 1
    failure: Failure | None = None
    """Set once only its dead letter remains to be written."""


class Window:
    """A strand is a key when `by_key`, and otherwise a whole feed. Safe to share between threads."""

    def __init__(self, *, by_key: bool, solo_from: float) -> None:
        self._by_key, self._solo_from = by_key, solo_from
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        self._rest = threading.Condition(self._lock)
        self._strands: dict[Hashable, deque[Task]] = {}  # each is ready, resting or running
        self._ready: deque[Hashable] = deque()
        self._resting: list[tuple[float, int, Hashable]] = []
        self._running: set[Task] = set()
        self._finished: list[tuple[Delivery, Settlement]] = []
        self._leaving: Collection[Hashable] = ()
        self._suspects: Counter[Hashable] = Counter()
        self._tiebreak = itertools.count()
        self._solo = self._closed = False

    @property
    def empty(self) -> bool:
        return not self._strands

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def add(self, deliveries: Iterable[Delivery]) -> None:
        strands, by_key, solo_from = self._strands, self._by_key, self._solo_from
        with self._lock:
            for delivery in deliveries:
                strand = delivery.key if by_key else delivery.feed
                if strand is None:
                    strand = object()
                tasks = strands.get(strand)
                if tasks is None:
                    tasks = strands[strand] = deque()
                    self._ready.append(strand)
                solo = delivery.returns >= solo_from and self._suspect(delivery)
                if self._suspects and delivery.returns < solo_from:
                    self._suspects.pop(delivery.feed, None)
                tasks.append(Task(delivery, strand, solo))
            self._work.notify(len(self._ready))

    def take(self, most: int) -> list[Task]:
        """Wait for tasks that may start. Returns none once the window is closed."""
        with self._lock:
            while not self._closed:
                rest = self._wake_rested() if self._resting else None
                if self._ready and not self._solo and (tasks := self._pick(most)):
                    self._running.update(tasks)
                    if self._ready or self._resting:
                        self._work.notify()
                    return tasks
                self._work.wait(rest)
            return []

    def finish(self, tasks: list[Task], settlement: Settlement) -> None:
        with self._lock:
            for task in tasks:
                self._finished.append((task.delivery, settlement))
            self._stop_running(tasks, 0)

    def put_back(self, tasks: list[Task], delay: float = 0) -> None:
        """Return started tasks to the front of their strands, which rest for `delay` seconds."""
        with self._lock:
            for task in reversed(tasks):
                if task.delivery.feed not in self._leaving:
                    self._strands[task.strand].appendleft(task)
            self._stop_running(tasks, delay)

    def collect(self) -> list[tuple[Delivery, Settlement]]:
        with self._lock:
            finished, self._finished = self._finished, []
            return finished

    def drop(self, feeds: Collection[Hashable]) -> None:
        """Forget the unstarted tasks of these feeds, and wait until their started ones have ended."""
        with self._lock:
            self._leaving = feeds
            for feed in feeds:
                self._suspects.pop(feed, None)
            running = {task.strand for task in self._running}
            for strand, tasks in list(self._strands.items()):
                kept = self._strands[strand] = deque(t for t in tasks if t.delivery.feed not in feeds)
                if not kept and strand not in running:
                    del self._strands[strand]
            self._ready = deque(strand for strand in self._ready if strand in self._strands)
            self._resting = sorted(entry for entry in self._resting if entry[2] in self._strands)
            self._work.notify()
            self._rest.wait_for(lambda: all(task.delivery.feed not in feeds for task in self._running))
            self._leaving = ()

    def close(self) -> None:
        """Start nothing more."""
        with self._lock:
            self._closed = True
            self._work.notify_all()

    def _suspect(self, delivery: Delivery) -> bool:
        """An event that kills its process ends up near the front of what comes back. Running alone is slow,
        and orderly restarts return events too, so the part that runs alone starts small and grows with each return.
        """
        self._suspects[delivery.feed] += 1
        return delivery.last_chance or bool(self._suspects[delivery.feed] <= 4 ** min(delivery.returns, 10))

    def _pick(self, most: int) -> list[Task]:
        queue = self._strands[self._ready[0]]
        first = queue[0]
        if first.solo:
            if self._running:
                return []
            self._solo = True
        if most == 1 or first.solo or first.unbatched:
            self._ready.popleft()
            return [queue.popleft()]
        tasks: list[Task] = []
        while self._ready and len(tasks) < most:
            queue, before = self._strands[self._ready[0]], len(tasks)
            while queue and len(tasks) < most and not (queue[0].solo or queue[0].unbatched):
                tasks.append(queue.popleft())
            if len(tasks) == before:
                break
            self._ready.popleft()
        return tasks

    def _stop_running(self, tasks: list[Task], delay: float) -> None:
        """The caller's thread goes on to `take`, which wakes others if there is more to do."""
        self._running.difference_update(tasks)
        self._solo = False
        for strand in (tasks[0].strand,) if len(tasks) == 1 else dict.fromkeys(t.strand for t in tasks):
            if not self._strands[strand]:
                del self._strands[strand]
            elif delay:
                heapq.heappush(self._resting, (time.monotonic() + delay, next(self._tiebreak), strand))
            else:
                self._ready.append(strand)
        if self._leaving:
            self._rest.notify()

    def _wake_rested(self) -> float | None:
        """Make due strands ready, and return the seconds until the next is due."""
        now = time.monotonic()
        while self._resting and self._resting[0][0] <= now:
            self._ready.append(heapq.heappop(self._resting)[2])
        return self._resting[0][0] - now if self._resting else None
