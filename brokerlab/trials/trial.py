"""Runs one variant on one lane, into a folder of its own."""

import logging
import shutil
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from brokerlab.errors import BrokerError
from brokerlab.lanes.catalogue import Promises
from brokerlab.transport.addresses import KafkaAddress
from brokerlab.trials.crew import Crew, Inconclusive
from brokerlab.trials.history import FORMAT
from brokerlab.trials.params import Params
from brokerlab.trials.reading import TURNS
from brokerlab.trials.roles import Venue
from brokerlab.trials.scenario import Variant
from brokerlab.trials.stage import Stage
from brokerlab.workloads.event import Event
from brokerlab.workloads.files import EventFile
from brokerlab.workloads.orders import generate

SESSION_SECONDS = 6
"""The least that a Kafka broker allows by default. Recovery from a crash takes about this long."""

log = logging.getLogger("brokerlab")


@dataclass(frozen=True)
class Run:
    """What all trials of a run share."""

    prefix: str
    """Every name made on a broker starts with this."""
    seed: int
    file: EventFile | None
    file_events: Sequence[Event]
    handler: str | None
    cancelled: threading.Event = field(default_factory=threading.Event)


@dataclass(frozen=True)
class Trial:
    variant: Variant
    lane: Promises
    params: Params

    @property
    def name(self) -> str:
        return f"{self.variant.scenario.name}.{self.variant.name}.{self.lane.name}"

    def run(self, run: Run, folder: Path, address: str, *, clean_up: bool) -> None:
        """Whatever goes wrong with brokers or workers ends up in the history, not as an exception."""
        variant, params = self.variant, self.params
        (folder / TURNS).mkdir(parents=True)
        topic = f"{run.prefix}.{self.name}"
        options: dict[str, Any] = {self.lane.broker: address, "group_prefix": f"{topic}."}
        if (
            self.lane.name == "kafka"
            and not {"group.protocol", "session.timeout.ms"} & KafkaAddress.parse(address).settings.keys()
        ):
            options |= {"kafka_settings": {"session.timeout.ms": SESSION_SECONDS * 1000}}
        venue = Venue(folder, time.monotonic(), run.seed, topic, self.lane.name, options, run.file, run.handler)
        events = run.file_events or list(generate(params.count, run.seed, customers=params.customers, skew=params.skew))
        crew = Crew(venue, run.cancelled)
        stage = Stage(venue, crew, params, events)
        crew.record(
            "trial",
            format=FORMAT,
            scenario=variant.scenario.name,
            variant=variant.name,
            lane=self.lane.name,
            question=variant.scenario.question,
            setting=variant.setting,
            supplied=self.lane.supplied,
            params=asdict(params),
        )
        try:
            outlook = variant.story(stage)
            crew.record("expect", expect=asdict(outlook(self.lane) if callable(outlook) else outlook))
            stage.finish()
        except (Inconclusive, BrokerError) as error:
            crew.record("inconclusive", reason=str(error))
        finally:
            crew.record("end")
            crew.close()
            shutil.rmtree(folder / TURNS)
            try:
                stage.clear_away(delete=clean_up)
            except BrokerError as error:
                log.warning("names under %s are left on the broker: %s", topic, error)
