"""The brokers that a command starts for itself let in no one else."""

import logging
import re
from contextlib import suppress

import psutil
import pytest
from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

import brokerlab
from brokerlab import BrokerError, Topic
from brokerlab.brokers import local

pytestmark = pytest.mark.xdist_group("private")


class Enough(Exception):
    pass


@pytest.mark.parametrize("command", ["compare", "bench"])
def test_a_command_asks_for_private_brokers(tmp_path, monkeypatch, command):
    def start_all(clusters, say):
        passwords.extend(each.password for each in clusters)
        raise Enough

    passwords = []
    monkeypatch.setattr(local, "start_all", start_all)
    monkeypatch.setenv("BROKERLAB_HOME", str(tmp_path / "home"))
    for run in ("first", "second"):
        with pytest.raises(Enough):
            getattr(brokerlab, command)(out=tmp_path / run)
    assert len(passwords) == 4
    assert min(map(len, passwords)) >= 32
    assert passwords[0] != passwords[-1]
    with pytest.raises(Enough):
        brokerlab.LocalBrokers().address("kafka")
    assert passwords[-1] is None


@pytest.fixture(scope="module")
def private():
    with local.temporary(["kafka", "rabbitmq"], print, private=True) as clusters:
        yield clusters


@pytest.mark.slow
@pytest.mark.parametrize(("broker", "lane"), [("kafka", "kafka"), ("rabbitmq", "rabbitmq-classic")])
def test_only_the_password_opens_a_private_broker(private, broker, lane):
    cluster = private[broker]
    with Topic("t", lane, groups=["g"], **{broker: cluster.address}) as topic:
        topic.create()
    stranger = cluster.address.replace(cluster.password, "guess")
    if broker == "rabbitmq":
        stranger = re.sub(r"//.*@", "//", stranger)  # guest
    with pytest.raises(BrokerError), Topic("t", lane, groups=["g"], **{broker: stranger}) as topic:
        topic.backlog("g")


@pytest.mark.slow
def test_neither_listener_of_kafka_serves_a_plain_client(private):
    cluster = private["kafka"]
    client = AdminClient({"bootstrap.servers": f"127.0.0.1:{cluster.client_ports[0]}"}, logger=logging.getLogger())
    with pytest.raises(KafkaException):
        client.list_topics(timeout=2)
    assert "CONTROLLER:SASL_PLAINTEXT" in (cluster.node_folder(0) / "server.properties").read_text()


@pytest.mark.slow
def test_the_password_is_on_no_command_line_and_in_no_log(private):
    for cluster in private.values():
        assert cluster.folder.stat().st_mode & 0o077 == 0
        assert cluster.password not in cluster.log(0).read_text()
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                assert cluster.password not in " ".join(process.cmdline())


@pytest.mark.slow
def test_a_run_on_a_broker_of_its_own_saves_no_password(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import pathlib\n"
        "from brokerlab import Expect, Scenario\n"
        "scenario = Scenario('mine', '?')\n"
        "@scenario.variant('v', '', count=5, nodes=1)\n"
        "def story(stage):\n"
        "    pathlib.Path(__file__).with_name('password').write_text(stage.faults.cluster.password)\n"
        "    stage.create('g')\n"
        "    stage.send(stage.events)\n"
        "    return Expect('nobody reads', must=['waiting'])\n"
    )
    result = brokerlab.compare(str(tmp_path / "mine.py"), lanes=["rabbitmq-classic"], out=tmp_path / "run")
    assert result.exit_status == 0
    password = (tmp_path / "password").read_bytes()
    assert not [file for file in result.folder.rglob("*.*") if file.is_file() and password in file.read_bytes()]
