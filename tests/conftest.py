import os
import uuid
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings
from support import ALL_LANES, conda_program, missing

from brokerlab import JsonCodec, Topic
from brokerlab.brokers import local
from brokerlab.brokers.install import VALKEY_SERIES
from brokerlab.brokers.valkey import ValkeyCluster
from brokerlab.lanes.registry import LANES

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


def pytest_configure(config):
    """Not in addopts, so that a user's own test runs in a clone that lacks these plugins."""
    config.option.nbmake = config.option.benchmark_disable = True


@pytest.fixture(scope="session", autouse=True)
def _own_home(tmp_path_factory):
    """No test may meet the user's own brokers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BROKERLAB_HOME", str(tmp_path_factory.mktemp("home")))
        for name in ("KAFKA", "RABBITMQ", "VALKEY", "METRICS"):
            patch.delenv(f"BROKERLAB_{name}", raising=False)
        yield


@pytest.fixture(scope="session")
def clusters(_own_home):
    """Shared by tests that leave the brokers running. BROKERLAB_TEST_KAFKA and _RABBITMQ name running ones to use."""
    given = {name: os.environ.get(f"BROKERLAB_TEST_{name.upper()}") for name in ("kafka", "rabbitmq")}
    if all(given.values()):
        yield {name: SimpleNamespace(address=address) for name, address in given.items()}
        return
    with local.temporary(["kafka", "rabbitmq"], print) as started:
        yield started


@pytest.fixture(scope="session")
def _spare_clusters(_own_home):
    with local.temporary(["kafka", "rabbitmq"], print) as started:
        yield started


@pytest.fixture
def breakable(_spare_clusters):
    """Brokers that a test may kill or freeze."""
    yield _spare_clusters
    for cluster in _spare_clusters.values():
        cluster.thaw(0)
        cluster.start()


@pytest.fixture
def brokers(request):
    return request.getfixturevalue("breakable" if "breakable" in request.fixturenames else "clusters")


@pytest.fixture
def addresses(brokers):
    return {name: cluster.address for name, cluster in brokers.items()}


@pytest.fixture
def env(addresses):
    return os.environ | {f"BROKERLAB_{name.upper()}": address for name, address in addresses.items()}


@pytest.fixture(params=ALL_LANES)
def lane(request):
    return request.param


@pytest.fixture
def cluster(brokers, lane):
    return brokers[LANES[lane].broker]


@pytest.fixture
def make_topic(addresses, lane):
    """Topics of JSON values, under one fresh name, with the group g."""
    name, made = f"t{uuid.uuid4().hex[:10]}", []

    def make(**options):
        defaults = {"groups": ["g"], "shards": 2, "codec": JsonCodec(), "group_prefix": name, **addresses}
        made.append(Topic(name, options.pop("lane", lane), **defaults | options))
        return made[-1]

    yield make
    for topic in made:
        topic.close()


@pytest.fixture
def topic(make_topic):
    return make_topic()


@pytest.fixture
def valkey(tmp_path_factory):
    conda_program("valkey-server", VALKEY_SERIES)
    with closing(ValkeyCluster(tmp_path_factory.mktemp("valkey"))) as server:
        local.start_all([server], print)
        yield server


@pytest.fixture(scope="session")
def data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        missing("the public data in ../shared/data")
    return folder
