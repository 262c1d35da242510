"""A consumer's side of a trial: the work, its kill points, and the record of both."""

import fcntl
import itertools
import os
import random
import signal
import sqlite3
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from brokerlab.consumers.claims import Member
from brokerlab.consumers.contract import Delivery, Message, Release, Settlement, Source
from brokerlab.consumers.inbox import Inbox
from brokerlab.trials.handlers import load_handler
from brokerlab.trials.history import Recorder, digest
from brokerlab.trials.roles import Reader, Venue

EFFECTS_FILE = "effects.sqlite"
TURNS = "turns"
_SLOW_SECONDS = 0.2
_SLOW_HANDLERS = 40


class Poisoned(Exception):
    """What a scenario's poison event raises."""


class _RecordedSource:
    """Passes every call on, and records what came, what was settled and what was taken away."""

    def __init__(self, source: Source, record: Recorder) -> None:
        self._source, self._record = source, record
        self.can_requeue = source.can_requeue
        self._held: set[Delivery] = set()
        self._settled: dict[Settlement, list[str | None]] = {}
        self._shards: frozenset[int] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def open(self, release: Release) -> None:
        def recorded_release(feeds: Any) -> None:
            release(feeds)
            self._flush()
            if dropped := {each for each in self._held if each.feed in feeds}:
                self._held -= dropped
                self._record("released", ids=[each.id for each in dropped])

        self._source.open(recorded_release)
        self._shards = self._source.shards()
        self._record("ready", shards=None if self._shards is None else sorted(self._shards))

    def poll(self, timeout: float) -> list[Delivery]:
        deliveries = self._source.poll(timeout)
        if (shards := self._source.shards()) != self._shards:
            self._shards = shards
            self._record("owns", shards=sorted(shards or ()))
        if deliveries:
            self._held.update(deliveries)
            self._record("received", ids=[each.id for each in deliveries])
        return deliveries

    def settle(self, delivery: Delivery, settlement: Settlement) -> None:
        self._source.settle(delivery, settlement)
        self._held.discard(delivery)
        self._settled.setdefault(settlement, []).append(delivery.id)

    def commit(self, *, wait: bool) -> None:
        self._source.commit(wait=wait)
        self._flush()

    def close(self) -> None:
        self._source.close()
        self._flush()

    def _flush(self) -> None:
        while self._settled:
            settlement, ids = self._settled.popitem()
            self._record("settled" if settlement == "done" else "requeued", ids=ids)


class _Work:
    def __init__(self, venue: Venue, role: Reader, record: Recorder, keys: Mapping[str, str]) -> None:
        self._keys = keys
        self._venue, self._role, self._record = venue, role, record
        self._user = load_handler(venue.handler) if venue.handler else None
        self._user_seconds = 0.0
        self._started = itertools.count(1)
        self._once = Inbox(self._open_effects).once(self._effect) if role.inbox else None

    def handle(self, message: Message) -> None:
        role, nth = self._role, next(self._started)
        proof = digest([message.key, message.value])  # before the user's handler can change it
        self._maybe_die("before-work", nth, message)
        self._spend_time(message)
        try:
            if message.id in role.poison:
                raise Poisoned("this event always fails")
            with self._turn(message):
                ran = self._once(message) if self._once else self._effect(message, None)
                self._record("handled" if ran else "skipped", id=message.id, digest=proof, shard=message.shard)
        except Exception as error:
            self._record("failed", id=message.id, attempt=message.attempt, error=repr(error)[:200])
            raise
        self._maybe_die("after-work", nth, message)

    @contextmanager
    def _turn(self, message: Message) -> Iterator[None]:
        """A key's handler and its entry in the history form one step across processes.

        Otherwise a ledger kept by the user's handler could hold two close events in the other order.
        """
        key = self._keys.get(message.id or "")
        if key is None:
            yield
            return
        with (self._venue.folder / TURNS / f"{message.group}-{zlib.crc32(key.encode()) % 512}").open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def _effect(self, message: Message, cursor: sqlite3.Cursor | None) -> bool:
        if self._user:
            started = time.monotonic()
            self._user(message)
            self._user_seconds = time.monotonic() - started
        if cursor:
            cursor.execute("INSERT INTO effects VALUES (?, ?)", (message.group, message.id))
        return True

    def _open_effects(self) -> sqlite3.Connection:
        database = sqlite3.connect(self._venue.folder / EFFECTS_FILE, timeout=60)
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = NORMAL")  # enough against SIGKILL
        database.execute("CREATE TABLE IF NOT EXISTS effects (consumer_group TEXT, id TEXT)")
        return database

    def _spend_time(self, message: Message) -> None:
        role, seconds = self._role, self._role.seconds
        if role.uneven:
            seconds *= random.Random(f"{self._venue.seed}:{message.id}").uniform(0, 2)
        if message.id in role.slow:
            seconds += _SLOW_SECONDS + min(5.0, _SLOW_HANDLERS * (self._user_seconds + role.seconds))
        if seconds:
            time.sleep(seconds)

    def _maybe_die(self, point: str, nth: int, message: Message) -> None:
        kill = self._role.kill
        if kill and (kill.point, kill.nth) == (point, nth):
            self._record("fault", kind="SIGKILL", point=point, id=message.id)
            os.kill(os.getpid(), signal.SIGKILL)


def run_reader(
    venue: Venue,
    name: str,
    group: str,
    role: Reader,
    member: Member,
    keys: Mapping[str, str],
    orders: Iterator[object],
) -> None:
    """Gets ready, then waits for one more order before it joins, so that start-up is not in any measure."""
    record = venue.recorder(worker=name, group=group)
    work = _Work(venue, role, record, keys)
    with venue.open_topic() as topic:
        consumer = topic.consumer(
            group,
            work.handle,
            commit=role.commit,
            retry=role.retry,
            prefetch=role.prefetch,
            concurrency=role.concurrency,
            member=member,
        )
    consumer.source = _RecordedSource(consumer.source, record)
    record("loaded")
    if next(orders, None):
        consumer.run()
