"""Wraps the library's source, so that the history shows what a consumer held."""

from collections.abc import Sequence
from typing import Any

from brokerlab.consumers.contract import Delivery, Settlement, Source, SourceListener
from brokerlab.trials.history import Recorder


class RecordedSource:
    """Passes every call on, and records what came, what was settled and what was taken away."""

    def __init__(self, source: Source, record: Recorder) -> None:
        self._source, self._record = source, record
        self.can_requeue = source.can_requeue
        self._held: set[Delivery] = set()
        self._settled: dict[Settlement, list[str | None]] = {}
        self._shards: frozenset[int] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def open(self, listener: SourceListener) -> None:
        def recorded_release(feeds: Any) -> None:
            listener.release(feeds)
            self._flush()
            if dropped := {each for each in self._held if each.feed in feeds}:
                self._held -= dropped
                self._record("released", ids=[each.id for each in dropped])

        recorded = SourceListener()
        recorded.release = recorded_release  # type: ignore[method-assign]
        self._source.open(recorded)
        self._shards = self._source.shards()
        self._record("ready", shards=None if self._shards is None else sorted(self._shards))

    def poll(self, timeout: float) -> list[Delivery]:
        deliveries = self._source.poll(timeout)
        if (shards := self._source.shards()) != self._shards:
            self._shards = shards
            self._record("owns", shards=sorted(shards or ()))
        if deliveries:
            self._held.update(deliveries)
            size = sum(len(each.body or b"") for each in deliveries)
            self._record("received", ids=[each.id for each in deliveries], bytes=size)
        return deliveries

    def settle(self, deliveries: Sequence[Delivery], settlement: Settlement) -> None:
        self._source.settle(deliveries, settlement)
        self._held.difference_update(deliveries)
        self._settled.setdefault(settlement, []).extend(each.id for each in deliveries)

    def commit(self, *, wait: bool) -> None:
        self._flush()  # first: a kill in between must not leave an event committed and unrecorded
        self._source.commit(wait=wait)

    def close(self) -> None:
        self._flush()
        self._source.close()

    def _flush(self) -> None:
        while self._settled:
            settlement, ids = self._settled.popitem()
            self._record("settled" if settlement == "done" else "requeued", ids=ids)
