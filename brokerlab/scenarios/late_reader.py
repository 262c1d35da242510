"""A group that is added after events have been sent and handled."""

from brokerlab.lanes.catalogue import Promises
from brokerlab.trials.expectation import Expect
from brokerlab.trials.scenario import Outlook, Scenario
from brokerlab.trials.stage import Stage

scenario = Scenario("late-reader", "Can a consumer that is added later read what was sent before?")


@scenario.variant("from-start", "Shipping and billing read. Analytics joins halfway.", quick=True)
def from_start(stage: Stage) -> Outlook:
    half = (len(stage.events) + 1) // 2
    stage.create("shipping", "billing")
    billing = stage.hire("billing")
    stage.start("shipping")
    stage.join(billing)
    stage.send(stage.events[:half])
    stage.drain()
    stage.add_group("analytics")
    stage.start("analytics")
    stage.send(stage.events[half:])
    stage.drain()

    def expect(lane: Promises) -> Expect:
        may = [] if lane.ordered else ["reordered"]
        if lane.replays:
            return Expect("a log keeps its events, and each group has its own position", may=may)
        return Expect("a queue gets only what is sent after it is bound", exactly={"analytics.missed": half}, may=may)

    return expect
