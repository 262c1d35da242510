"""What every lane implements, for one topic."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from brokerlab.consumers.contract import CrashCounter, DeadLetterWriter, Member, Source
from brokerlab.consumers.dead_letters import DeadLetter
from brokerlab.lanes.start import Start
from brokerlab.producers.contract import Limits, Sender
from brokerlab.transport.record import Record

DEFAULT_SHARDS = 6
LETTER_LIMITS = Limits(size=32 * 2**20)
"""A dead letter is its event and more, and another program's event may be over our own limit."""


@dataclass(frozen=True, repr=False)
class Setup:
    topic: str
    address: str
    client_settings: Mapping[str, Any]
    storage: Mapping[str, Any]
    """Kafka topic settings or RabbitMQ queue arguments. None removes one of brokerlab's own."""
    group_prefix: str
    dead_letter_suffix: str

    def storage_over(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in {**defaults, **self.storage}.items() if value is not None}


@dataclass(frozen=True)
class SourceOptions:
    """What a member asks of its source."""

    at_once: int
    """How many events its handlers can have in hand."""
    prefetch: int | None
    member: Member | None
    automatic: bool = False
    """Leave commits to the client or the broker, which know nothing of the work."""


@dataclass(frozen=True)
class ShardView:
    """What a broker tells of one group and shard. None is unknown."""

    backlog: int | None = None
    consumers: int | None = None
    position: int | None = None
    oldest: float | None = None
    """When the oldest waiting event was sent."""
    holding_since: float | None = None
    """When its owner began to hold for an outage. None if it does not, or the lane has no place to say so."""


class Lane(ABC):
    def __init__(self, setup: Setup) -> None:
        self.setup, self.topic = setup, setup.topic

    @abstractmethod
    def shard_count(self) -> int:
        """0 if the topic does not exist."""

    @abstractmethod
    def create(self, shards: int) -> int:
        """Create the topic unless it exists, and return how many shards it has."""

    @abstractmethod
    def grow(self, shards: int) -> None:
        """Add shards, with every client stopped. Each group must then be created again."""

    @abstractmethod
    def create_group(self, group: str, start: Start) -> bool:
        """Create what the group lacks. True if it is new, and so was placed at `start`."""

    @abstractmethod
    def rewind(self, group: str, start: Start) -> None:
        """Move a stopped group."""

    @abstractmethod
    def sender(self, limits: Limits) -> Sender: ...

    @abstractmethod
    def source(self, group: str, options: SourceOptions) -> Source: ...

    @abstractmethod
    def letter_writer(self, group: str) -> DeadLetterWriter: ...

    def crash_counter(self, group: str) -> CrashCounter | None:
        return None

    @abstractmethod
    def dead_letters(self, group: str) -> Iterator[DeadLetter]:
        """The letters not yet redriven, each key's in the order written."""

    def redrive_lock(self, group: str) -> AbstractContextManager[object]:
        return nullcontext()

    @abstractmethod
    def group_sender(self, group: str) -> Sender:
        """Sends by a way that only this group reads."""

    @abstractmethod
    def redrive(self, group: str, batches: Iterable[Sequence[DeadLetter]]) -> None:
        """Send the letters to this group alone. Each counts as redriven only once it is confirmed."""

    @abstractmethod
    def backlog(self, group: str) -> int | None:
        """Events that the broker holds for the group, or None where it cannot tell."""

    @abstractmethod
    def has_group(self, group: str) -> bool: ...

    @abstractmethod
    def observe(self, group: str) -> tuple[int | None, list[ShardView]]:
        """How many consumers the group has, and each shard. It takes no event, and changes no order or count."""

    @abstractmethod
    def letter_counter(self, group: str) -> Callable[[], Counter[int]]:
        """A function that counts, by shard, the letters not yet redriven. Each call reads only what is new."""

    def positions(self, group: str) -> list[int] | None:
        """The next offset to read in each shard, or None where there is none or it cannot be told."""
        return None

    def retained(self) -> tuple[list[int], list[Record]]:
        """On a log, each shard's first offset, and all the events that it still keeps."""
        return [], []

    @abstractmethod
    def drain(self, group: str) -> Iterator[Record]:
        """All that a stopped group is still owed. For audits: it may use the events up."""

    @abstractmethod
    def delete(self, groups: Iterable[str]) -> None:
        """Delete the topic, and those groups with their dead letters."""

    def node_count(self) -> int | None:
        """None where the protocol does not tell."""
        return None

    @abstractmethod
    def broker_version(self) -> str | None: ...

    @abstractmethod
    def close(self) -> None: ...
