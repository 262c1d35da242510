"""What a scenario's story can do. Nothing here tells it which lane it is on."""

import sqlite3
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from brokerlab.lanes.topic import Topic
from brokerlab.trials.crew import Crew, Inconclusive, Worker
from brokerlab.trials.draining import audit, drained
from brokerlab.trials.params import Params
from brokerlab.trials.reading import EFFECTS_FILE
from brokerlab.trials.roles import Reader, Sending, Venue
from brokerlab.trials.view import View
from brokerlab.workloads.event import Event

_BROKER_DEFAULTS = {
    "queue_arguments": dict.fromkeys(["x-dead-letter-exchange", "x-dead-letter-strategy", "x-delivery-limit"]),
    "topic_config": {"share.delivery.count.limit": None},
}


class Stage:
    """Every method returns once what it asks for has happened, or makes the trial inconclusive."""

    def __init__(self, venue: Venue, crew: Crew, params: Params, events: Sequence[Event]) -> None:
        self.params, self.events, self.seed = params, list(events), venue.seed
        self._venue, self._crew = venue, crew
        self._topic: Topic | None = None
        self._producer: Worker | None = None
        self._orders = 0
        self.groups: list[str] = []

    @property
    def view(self) -> View:
        self._crew.refresh()
        return self._crew.view

    def create(self, *groups: str, dead_letters: bool = True) -> None:
        """Create the topic and these groups. Without `dead_letters`, the broker's own defaults apply."""
        options = {
            **self._venue.options,
            **({} if dead_letters else _BROKER_DEFAULTS),
            "shards": self.params.shards,
        }
        self._venue = self._crew.venue = replace(self._venue, options=options)
        self._topic = self._venue.open_topic()
        self._topic.create()
        for group in groups:
            self.add_group(group)

    def add_group(self, group: str) -> None:
        """It reads from the start, which on a lane without replay is the next event."""
        self.groups.append(group)
        self._opened().create_group(group)
        owed_from = 0 if self._opened().promises.replays else len(self.view.sends)
        self._crew.record("group", group=group, owed_from=owed_from)

    def hire(self, group: str, count: int | None = None, **role: Any) -> list[Worker]:
        """Start consumer processes that do not join yet. `role` takes the fields of Reader."""
        self._opened()
        count = count or self.params.workers
        reader = Reader(**{"seconds": self.params.seconds, **role})
        keys = {e.id: e.key for e in self.events if e.key is not None} if self._venue.handler else {}
        return [self._crew.hire("reader", group, group, reader, (place, count), keys) for place in range(count)]

    def join(self, workers: list[Worker], *, settle: bool = True) -> None:
        """Let them join. With `settle`, wait until the shards are shared out."""
        self._crew.wait("workers to load", lambda: all(each.view.loaded for each in workers))
        for worker in workers:
            worker.joined = True
            worker.tell("join")
        if settle:
            for group in {str(each.group) for each in workers}:
                self._crew.wait(f"{group} to share out its shards", lambda group=group: self._settled(group))  # type: ignore[misc]

    def start(self, group: str, count: int | None = None, **role: Any) -> list[Worker]:
        workers = self.hire(group, count, **role)
        self._hire_producer()
        self.join(workers)
        return workers

    def send(
        self,
        events: Sequence[Event],
        *,
        wrong_key: bool = False,
        garbled: Collection[str] = (),
        wait: bool = True,
    ) -> None:
        """Without `wait`, the story goes on while the producer sends."""
        self._hire_producer().tell(Sending(list(events), wrong_key, garbled))
        self._orders += 1
        if wait:
            self.await_sends()

    def await_sends(self) -> None:
        if producer := self._producer:
            self._crew.wait("the sends to end", lambda: producer.view.orders_done >= self._orders)
        if self._crew.view.sends and not self._crew.view.confirms:
            raise Inconclusive("the broker confirmed no event")

    def await_kill(self, worker: Worker) -> float:
        """Wait until the worker has died at its kill point, and return when that was."""
        self._crew.wait(f"the kill of {worker.name}", lambda: worker.view.fault and not worker.alive)
        assert worker.view.fault
        return float(worker.view.fault["t"])

    def drain(self, *groups: str) -> None:
        """Wait until those groups, or all, have done all that they ever will."""
        self.await_sends()
        for group in groups or self.groups:
            self._crew.wait(f"{group} to drain", drained(self._crew, self._opened(), group))

    def stop(self, workers: list[Worker]) -> None:
        self._crew.stop(workers)

    def commits(self, group: str) -> dict[str, Any]:
        """What the broker says of a group with no member: its committed offsets, or its queues' depth."""
        topic = self._opened()
        if not topic.promises.commits_positions:
            return {"queue_depth": topic.backlog(group)}
        return {"committed_offsets": self._crew.wait("the group's commits", lambda: topic.lane.positions(group), 30)}

    def effects(self) -> Counter[str]:
        """How often each event took effect in the database that workers with an inbox write to."""
        with closing(sqlite3.connect(self._venue.folder / EFFECTS_FILE)) as database:
            return Counter(identity for (identity,) in database.execute("SELECT id FROM effects"))

    def measure(self, name: str, value: Any) -> None:
        self._crew.record("measure", name=name, value=round(value, 3) if isinstance(value, float) else value)

    def note(self, text: str) -> None:
        """A caveat for the result to carry."""
        self._crew.record("note", text=text)

    def finish(self) -> None:
        """Stop every worker, and audit every group."""
        self._crew.stop([each for each in self._crew.workers if each.alive])
        for group in self.groups:
            audit(self._crew, self._opened(), group)

    def clear_away(self, *, delete: bool) -> None:
        if self._topic:
            with self._topic as topic:
                if delete:
                    topic.lane.delete(self.groups)

    def _opened(self) -> Topic:
        if self._topic is None:
            raise Inconclusive("the story must call stage.create first")
        return self._topic

    def _hire_producer(self) -> Worker:
        self._opened()
        self._producer = self._producer or self._crew.hire("sender", None)
        return self._producer

    def _settled(self, group: str) -> bool:
        members = [each.view for each in self._crew.members(group)]
        if not all(each.ready for each in members):
            return False
        if any(each.shards is None for each in members):
            return True
        owned = sorted(shard for each in members for shard in each.shards or ())
        owners = sum(bool(each.shards) for each in members)
        return owned == list(range(self.params.shards)) and owners == min(len(members), self.params.shards)
