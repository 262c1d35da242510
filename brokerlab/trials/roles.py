"""What the stage tells a worker process. It travels by pipe, so no password is on a command line."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from brokerlab.consumers.policies import Commit, Retry
from brokerlab.lanes.topic import Topic
from brokerlab.schemas.orders import order_codec
from brokerlab.trials.history import FILE_NAME, Recorder
from brokerlab.workloads.event import Event
from brokerlab.workloads.files import EventFile


@dataclass(frozen=True)
class Venue:
    """Where a trial happens."""

    folder: Path
    epoch: float
    seed: int
    topic: str
    lane: str
    options: Mapping[str, Any] = field(repr=False)
    file: EventFile | None
    handler: str | None

    def recorder(self, **always: Any) -> Recorder:
        return Recorder(self.folder / FILE_NAME, self.epoch, **always)

    def open_topic(self) -> Topic:
        codec = self.file.codec() if self.file else order_codec()
        return Topic(self.topic, self.lane, codec=codec, **self.options)


@dataclass(frozen=True)
class Kill:
    """The worker sends itself SIGKILL at its nth event."""

    nth: int
    point: Literal["before-work", "after-work"]


@dataclass(frozen=True)
class Reader:
    """A consumer's part. The first fields are the library's own options."""

    commit: Commit = "after"
    retry: Retry = field(default_factory=Retry)
    prefetch: int | None = None
    concurrency: int = 1
    seconds: float = 0.0
    """How long an event takes, besides the user's handler."""
    uneven: bool = False
    """Each event takes between none and twice that."""
    slow: Collection[str] = ()
    """Ids of events that take far longer."""
    poison: Collection[str] = ()
    """Ids of events that always fail."""
    inbox: bool = False
    kill: Kill | None = None


@dataclass(frozen=True)
class Sending:
    """One order to the producer."""

    events: list[Event]
    wrong_key: bool = False
    """Route by the event's id, not its key."""
    garbled: Collection[str] = ()
    """Ids of events to send as undecodable bytes."""
