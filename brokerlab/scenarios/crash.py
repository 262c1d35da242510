"""A consumer that dies between its work and its commit."""

from typing import Any

from brokerlab.trials.expectation import Expect
from brokerlab.trials.roles import Kill
from brokerlab.trials.scenario import Outlook, Scenario
from brokerlab.trials.stage import Stage
from brokerlab.trials.trial import SESSION_SECONDS

scenario = Scenario("crash", "What does a consumer's crash lose, and what does it repeat?")

_PREFETCH = 20


def _crash(stage: Stage, point: Any, **role: Any) -> None:
    """One consumer is killed a fifth of the way in, and another takes its place."""
    stage.create("shipping")
    role["prefetch"] = _PREFETCH
    (replacement,) = stage.hire("shipping", 1, **role)
    (victim,) = stage.start("shipping", 1, kill=Kill(max(1, len(stage.events) // 5), point), **role)
    stage.send(stage.events, wait=False)
    killed_at = stage.await_kill(victim)
    before = stage.commits("shipping")
    stage.join([replacement], settle=False)
    stage.drain()
    stage.stop([replacement])
    for when, commits in (("before", before), ("after", stage.commits("shipping"))):
        for name, value in commits.items():
            stage.measure(f"{name}_{when}", value)
    resumed = [each["t"] for each in stage.view.groups["shipping"].completions if each["worker"] == replacement.name]
    stage.measure("recovery_seconds", resumed[0] - killed_at if resumed else None)


@scenario.variant("commit-first", "SIGKILL between the commit and the work.", quick=True)
def commit_first(stage: Stage) -> Outlook:
    _crash(stage, "before-work", commit="unsafe-first")
    because = "the broker had been told that the events in hand were done"
    return lambda lane: Expect(because, must=["lost"], may=[] if lane.ordered else ["reordered"])


@scenario.variant("commit-after", "SIGKILL between the work and the commit.", quick=True)
def commit_after(stage: Stage) -> Outlook:
    _crash(stage, "after-work")
    stage.note(f"A Kafka consumer group recovers only after its session timeout, here {SESSION_SECONDS} s.")
    because = "work that was done but not yet committed is delivered again"
    return lambda lane: Expect(because, must=["duplicated"], may=[] if lane.ordered else ["reordered"])


@scenario.variant("idempotent", "The same kill, with each id stored beside its effect.", quick=True)
def idempotent(stage: Stage) -> Outlook:
    _crash(stage, "after-work", inbox=True)
    effects = stage.effects()
    stage.measure("repeats_skipped", sum(each["op"] == "skipped" for each in stage.view.groups["shipping"].completions))
    stage.measure("effects", effects.total())
    stage.measure("effects_repeated", effects.total() - len(effects))
    stage.note("Only effects inside that SQLite transaction happen once. An email or an HTTP call is not covered.")
    total = len(stage.events)
    return lambda lane: Expect(
        "the id is stored in the same transaction as the effect, so a repeat is skipped",
        may=[] if lane.ordered else ["reordered"],
        measures={"repeats_skipped": (1, None), "effects": (total, total), "effects_repeated": (0, 0)},
    )
