"""Order within a key, when several consumers share the work."""

from collections.abc import Sequence

from brokerlab.lanes.catalogue import Promises
from brokerlab.trials.expectation import Expect
from brokerlab.trials.scenario import Outlook, Scenario
from brokerlab.trials.stage import Stage
from brokerlab.workloads.event import Event

scenario = Scenario("ordering", "Are one customer's events handled in the order that they were sent?")

_CLOSE, _ENOUGH_PAIRS, _SLOW_EVENTS = 60, 20, 5


def _closely_followed(events: Sequence[Event]) -> list[str]:
    """Ids of the events that another of their key soon follows, the closest first."""
    last: dict[str, int] = {}
    pairs = []
    for place, event in enumerate(events):
        if event.key is not None:
            if place - last.get(event.key, -_CLOSE - 1) <= _CLOSE:
                pairs.append((place - last[event.key], events[last[event.key]].id))
            last[event.key] = place
    return [identity for _, identity in sorted(pairs)]


def _race(stage: Stage, *, wrong_key: bool) -> bool:
    """Returns whether overtaking had enough chances to be sure to show."""
    followed = _closely_followed(stage.events)
    stage.create("shipping")
    stage.start("shipping", uneven=True, slow=set(followed[:: max(1, len(followed) // 20)][:_SLOW_EVENTS]))
    stage.send(stage.events, wrong_key=wrong_key)
    stage.drain()
    if len(followed) < _ENOUGH_PAIRS:
        stage.note("These events repeat a key too seldom, or too far apart, to be sure of showing overtaking.")
    return len(followed) >= _ENOUGH_PAIRS and stage.params.workers > 1


def _overtaking(sure: bool, because: str) -> Expect:
    return Expect(because, must=["reordered"]) if sure else Expect(because, may=["reordered"])


@scenario.variant("keyed", "Three consumers with uneven handling times.", quick=True, workers=3, seconds=0.001)
def keyed(stage: Stage) -> Outlook:
    sure = _race(stage, wrong_key=False)

    def expect(lane: Promises) -> Expect:
        if lane.ordered:
            return Expect("a key stays on one shard, which one consumer owns")
        if lane.replays:
            return _overtaking(
                False, "a share group may give one partition to several consumers, and promises no order"
            )
        return _overtaking(sure, "competing consumers take a key's events at the same time")

    return expect


@scenario.variant("wrong-key", "The same, sent under the event's id.", quick=True, workers=3, seconds=0.001)
def wrong_key(stage: Stage) -> Outlook:
    sure = _race(stage, wrong_key=True) and stage.params.shards > 1
    return _overtaking(sure, "a broker keeps order at best within the key that it is given")
