"""An event that no handler can get through."""

from brokerlab.consumers.policies import Retry
from brokerlab.lanes.catalogue import Promises
from brokerlab.trials.expectation import Expect
from brokerlab.trials.scenario import Outlook, Scenario
from brokerlab.trials.stage import Stage

scenario = Scenario("poison", "What does one event that always fails do to the rest?")


@scenario.variant("no-dead-letter", "No dead letters: the event is tried again for ever.", quick=True)
def no_dead_letter(stage: Stage) -> Outlook:
    poison = stage.events[len(stage.events) // 5].id
    stage.create("shipping", dead_letters=False)
    stage.start("shipping", poison={poison}, retry=Retry(attempts=None, delay=0.02, factor=1, unsafe_requeue=True))
    stage.send(stage.events)
    stage.drain()
    stage.measure("poison_attempts", stage.view.groups["shipping"].failures[poison])

    def expect(lane: Promises) -> Expect:
        may = [] if lane.ordered else ["reordered"]
        if lane.commits_positions:
            return Expect("a log cannot commit past an event, so its whole shard waits", must=["waiting"])
        if lane.counts_deliveries:
            return Expect(
                "the broker drops an event at its delivery limit, and tells nobody",
                exactly={"lost": 1},
                may=may,
            )
        return Expect(
            "a classic queue has no delivery limit, so the event circles for ever",
            exactly={"waiting": 1},
            may=may,
        )

    return expect


@scenario.variant("dead-letter", "The defaults. One event always fails, and one cannot be decoded.", quick=True)
def dead_letter(stage: Stage) -> Outlook:
    poison = stage.events[len(stage.events) // 5].id
    garbled = {stage.events[len(stage.events) // 2].id} - {poison}
    stage.create("shipping")
    stage.start("shipping", poison={poison})
    stage.send(stage.events, garbled=garbled)
    stage.drain()
    stage.measure("poison_attempts", stage.view.groups["shipping"].failures[poison])
    return lambda lane: Expect(
        "a failing event is set aside after three attempts and an undecodable one at once, so the rest flows on",
        exactly={"dead_lettered": 1 + len(garbled)},
        may=[] if lane.ordered else ["reordered"],
        measures={"poison_attempts": (3, 3)},
    )
