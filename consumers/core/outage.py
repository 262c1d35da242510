"""Tells an outage from a poison event. A poison event fails while others succeed, and in an outage all fail.

The evidence is the order in which calls began and ended. A success speaks against a failed event only if its call
began after that failure: one that was already under way says nothing about the dependency since.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from brokerlab.consumers.contract import Delivery, RetryState
from brokerlab.consumers.core.failures import is_connection_error, summary
from brokerlab.consumers.core.policies import Retry
from brokerlab.consumers.core.scheduler import KeyScheduler

FAILURES_IN_A_ROW = 64
"""So many events failing with no success between them are an outage, before any has used its attempts."""
_PROBES = Retry(delay=0.05, max_delay=2.0)
"""The waits between the calls of a consumer that holds."""


@dataclass(eq=False)
class Hold:
    """A time in which every call fails. The consumer commits none of those events, and makes one call at a time."""

    number: int
    since: float
    step: int
    reason: str
    next_probe: float
    probes: int = 0
    looked_ahead_at: int = -1
    """The count of probes when one more event was last asked for."""


def has_failed(delivery: Delivery) -> bool:
    return delivery.retry is not None and delivery.retry.error is not None


class OutageDetector:
    def __init__(self, scheduler: KeyScheduler, attempts: int | None) -> None:
        self._scheduler, self._attempts = scheduler, attempts
        self.hold: Hold | None = None
        self._holds = 0
        self._last_true_outage = 0  # the last hold after which an event that had failed in it succeeded
        self._success_began = self._success_ended = 0  # the latest steps, over all successful calls
        self._failures_in_a_row = 0
        self._blamed_for_a_connection = False  # since the last success

    def note_success(self, began: int, ended: int, state: RetryState | None) -> None:
        self._success_began, self._success_ended = max(self._success_began, began), ended
        self._failures_in_a_row, self._blamed_for_a_connection = 0, False
        if state and state.error:
            self._last_true_outage = max(self._last_true_outage, self.hold.number if self.hold else state.held_in)

    def note_failure(self, state: RetryState, began: int, ended: int) -> None:
        if not state.first_failed:
            state.first_began, state.first_failed = began, ended
            self._failures_in_a_row += not state.held_in
        state.last_failed = ended

    def note_dead_letter(self, state: RetryState) -> None:
        self._blamed_for_a_connection |= is_connection_error(state.error)

    def succeeded_since(self, step: int) -> bool:
        """Whether a call that began after that step has succeeded."""
        return 0 < step < self._success_began

    @property
    def everything_fails(self) -> bool:
        return self._failures_in_a_row >= FAILURES_IN_A_ROW

    def still_unreachable(self, state: RetryState) -> bool:
        """With a single key, or an event now and then, there is no other to try. A second lost connection tells."""
        return self._blamed_for_a_connection and is_connection_error(state.error)

    def unexplained_failures(self, running: list[Delivery]) -> int:
        """How many ordering keys are failing with no sign that others work meanwhile."""
        queues = list(self._scheduler.idle_queues())
        failing = [each for each in (*running, *(queue[0] for queue in queues)) if has_failed(each)]
        nothing_else = len(failing) == len(running) + sum(map(len, queues))
        states = (each.retry for each in failing if each.retry and not each.retry.dead_letter)
        return sum(not self._explained(state, nothing_else) for state in states)

    def _explained(self, state: RetryState, nothing_else: bool) -> bool:
        if self.succeeded_since(state.first_failed) or state.held_in > self._last_true_outage:
            return True
        # At the end of a burst no call begins later, so one that succeeded beside it has to do.
        return nothing_else and 0 < state.first_began < self._success_ended and not is_connection_error(state.error)

    def untried(self) -> Iterator[Delivery]:
        """The events that have not failed and may run now, in the order of their queues.

        Where a whole feed is one queue, they may pass an event that has used its attempts, but never their own key.
        """
        for queue in self._scheduler.idle_queues():
            first = queue[0].retry
            may_pass = not self._scheduler.by_key and first and self._attempts and first.failures >= self._attempts
            keys: set[bytes | None] = set()
            for each in queue if may_pass else (queue[0],):
                if each.key not in keys and not has_failed(each) and not (each.retry and each.retry.dead_letter):
                    yield each
                if each.key is not None:
                    keys.add(each.key)

    def begin_hold(self, error: Exception, step: int, now: float) -> None:
        self._holds += 1
        self.hold = Hold(self._holds, now, step, summary(error), now + _PROBES.wait_after(1))

    def choose_probe(self, now: float) -> Delivery | None:
        """Every other probe is the newest untried event, which gets past a run of poison events.

        The rest go to the oldest failed event and to the one that has waited longest since its last call, in turn.
        """
        assert self.hold
        by_age = attrgetter("sequence")
        firsts = (queue[0] for queue in self._scheduler.idle_queues())
        due = [each for each in firsts if each.retry and each.retry.error and each.retry.due <= now]
        if (self.hold.probes % 2 == 0 or not due) and (untried := max(self.untried(), key=by_age, default=None)):
            return untried
        return min(due, key=by_age if self.hold.probes % 4 == 1 else attrgetter("retry.last_failed"), default=None)

    def probe_failed(self, now: float) -> None:
        assert self.hold
        self.hold.probes += 1
        self.hold.next_probe = now + _PROBES.wait_after(self.hold.probes + 1)

    def end_hold(self, states: list[RetryState]) -> None:
        """The events that failed get their attempts afresh."""
        assert self.hold
        for state in states:
            state.failures = state.postponements = state.first_began = state.first_failed = state.last_failed = 0
            state.held_in = self.hold.number
        self.hold, self._failures_in_a_row = None, 0
