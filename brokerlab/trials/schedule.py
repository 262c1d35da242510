"""Decides which trials run at once, and gives those that break nodes brokers of their own."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from brokerlab.brokers import local
from brokerlab.brokers.cluster import Cluster
from brokerlab.brokers.install import Say
from brokerlab.brokers.lookup import Endpoint
from brokerlab.consumers.signals import HEED_SECONDS
from brokerlab.errors import BrokerError
from brokerlab.transport.addresses import Broker
from brokerlab.trials import runs
from brokerlab.trials.trial import Run, Trial

_AT_ONCE, _CLUSTERS_AT_ONCE = 5, 3
_TRIALS_FOR_A_SECOND_CLUSTER = 8


class Schedule:
    """Single nodes come first, then clusters, and last the timed trials, one by one."""

    def __init__(
        self, run: Run, folder: Path, endpoints: Mapping[Broker, Endpoint], temporary: Collection[Broker], say: Say
    ) -> None:
        self._run, self._folder, self._endpoints, self._temporary, self._say = run, folder, endpoints, temporary, say
        self._done, self._total, self._lock = itertools.count(1), 0, threading.Lock()
        self.versions: dict[Broker, str | None] = {}
        """Of the brokers started for trials of their own."""

    def run(self, trials: Sequence[Trial]) -> None:
        self._total = len(trials)
        self._say(f"Running {len(trials)} trial(s)")
        for trial in (each for each in trials if each.exemption):
            self._skip(trial, "not-applicable", str(trial.exemption))
        live = [each for each in trials if not each.exemption]
        for timed in (False, True):
            chosen = [each for each in live if each.variant.timed == timed]
            shared = [partial(self._on_shared, each) for each in chosen if not each.variant.nodes]
            self._at_once(1 if timed else _AT_ONCE, [*self._batches(chosen, 1), *shared])
            self._at_once(1 if timed else _CLUSTERS_AT_ONCE, self._batches(chosen, 3))

    def _batches(self, trials: Sequence[Trial], nodes: int) -> list[Callable[[], None]]:
        by_broker: dict[Broker, list[Trial]] = defaultdict(list)
        for trial in (each for each in trials if each.variant.nodes == nodes):
            by_broker[trial.lane.broker].append(trial)
        batches = []
        for broker, own in by_broker.items():
            ways = 2 if broker == "rabbitmq" and len(own) >= _TRIALS_FOR_A_SECOND_CLUSTER else 1  # it has more lanes
            batches += [partial(self._on_own, own[way::ways], broker, nodes) for way in range(ways)]
        return list(batches)

    def _at_once(self, most: int, jobs: Sequence[Callable[[], None]]) -> None:
        with ThreadPoolExecutor(most) as pool:
            try:
                for future in [pool.submit(job) for job in jobs]:
                    while not wait([future], HEED_SECONDS).done:
                        pass
                    future.result()
            except BaseException:
                self._run.cancelled.set()
                pool.shutdown(cancel_futures=True)
                raise

    def _on_shared(self, trial: Trial) -> None:
        broker = trial.lane.broker
        address = self._endpoints[broker].address
        trial.run(self._run, self._place(trial), address, clean_up=broker not in self._temporary)
        self._report(trial)

    def _on_own(self, trials: Sequence[Trial], broker: Broker, nodes: int) -> None:
        """One after another. A trial that does not end as expected may leave damage, so the next starts afresh."""
        with ExitStack() as stack:
            cluster: Cluster | None = None
            for trial in trials:
                if self._run.cancelled.is_set():
                    return
                try:
                    cluster = cluster or stack.enter_context(local.temporary([broker], self._say, nodes))[broker]
                    cluster.start()
                except BrokerError as error:
                    verdict = self._skip(trial, "inconclusive", str(error))
                else:
                    self.versions[broker] = cluster.version
                    trial.run(self._run, self._place(trial), cluster.address, cluster, clean_up=True)
                    verdict = self._report(trial)
                if verdict != "as-expected":
                    stack.close()
                    cluster = None

    def _skip(self, trial: Trial, verdict: str, reason: str) -> str:
        trial.skip(self._run, self._place(trial), verdict, reason)
        return self._report(trial)

    def _place(self, trial: Trial) -> Path:
        return runs.trial_folder(self._folder, trial.name)

    def _report(self, trial: Trial) -> str:
        checked = runs.check_trial(self._folder, trial.name)
        with self._lock:
            outcome = f"{checked['verdict']}, {checked['seconds']} s"
            self._say(f"[{next(self._done)}/{self._total}] {trial.variant.title} on {trial.lane.name}: {outcome}")
        return str(checked["verdict"])
