"""The lanes by name, and what each promises."""

from dataclasses import dataclass
from typing import Literal

from brokerlab.errors import InputError
from brokerlab.transport.addresses import Broker


@dataclass(frozen=True)
class Capabilities:
    name: str
    broker: Broker
    implementation: str
    """Imported at first use, so that a process loads one broker's client only."""
    ordered: bool = False
    """Each shard has one owner in a group, so a key's events are handled in order."""
    replay: Literal["no", "from the start", "from anywhere"] = "no"
    commits_positions: bool = False
    """A group's progress is one position for each shard, so it cannot pass an unsettled event."""
    counts_deliveries: bool = False
    tells_backlog: bool = True
    replicated: bool = True
    syncs: bool = False
    """By default an event is on the disk, not only in the page cache, before it is confirmed."""
    hold_seconds: float | None = None
    """How long a consumer can keep an event through an outage, where the broker's lock on it cannot be renewed."""
    supplied: str = ""
    """What brokerlab adds that the broker lacks."""

    @property
    def sharded(self) -> bool:
        return self.ordered or self.replays

    @property
    def routes(self) -> bool:
        """The broker picks each reader's events, so unwanted ones never cross the wire."""
        return self.broker == "rabbitmq"

    @property
    def replays(self) -> bool:
        return self.replay != "no"


LANES = {
    lane.name: lane
    for lane in (
        Capabilities(
            "kafka", "kafka", "kafka.lane:KafkaLane", ordered=True, replay="from anywhere", commits_positions=True
        ),
        Capabilities(
            "kafka-share",
            "kafka",
            "kafka.share:ShareLane",
            replay="from the start",
            counts_deliveries=True,
            tells_backlog=False,
            hold_seconds=20.0,
        ),
        Capabilities("rabbitmq-classic", "rabbitmq", "rabbitmq.queues:ClassicLane", replicated=False),
        Capabilities("rabbitmq-quorum", "rabbitmq", "rabbitmq.queues:QuorumLane", counts_deliveries=True, syncs=True),
        Capabilities(
            "rabbitmq-keyed",
            "rabbitmq",
            "rabbitmq.queues:KeyedLane",
            ordered=True,
            counts_deliveries=True,
            syncs=True,
            supplied="hashes keys to queues, and spreads the queues over consumers",
        ),
        Capabilities(
            "rabbitmq-stream",
            "rabbitmq",
            "rabbitmq.stream:StreamLane",
            ordered=True,
            replay="from anywhere",
            commits_positions=True,
            supplied="hashes keys to streams, and adds groups and their stored positions",
        ),
    )
}


def capabilities_of(lane: str) -> Capabilities:
    if lane not in LANES:
        raise InputError(f"unknown lane {lane!r}: choose from {', '.join(LANES)}")
    return LANES[lane]
