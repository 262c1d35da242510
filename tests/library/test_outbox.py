import signal
import sqlite3
import subprocess
import sys

import pytest
from support import ORDERED, in_key_order, lanes, numbers, owed, take, until

from brokerlab import BrokerError, InputError


@lanes(*ORDERED)
def test_events_accepted_while_the_broker_is_down_survive_sigkill(breakable, cluster, topic, addresses, tmp_path):
    topic.create()
    cluster.stop(0)
    script = f"""
import os, signal
from brokerlab import JsonCodec, Topic
outbox = Topic({topic.name!r}, {topic.promises.name!r}, codec=JsonCodec(), **{addresses!r}).outbox("out.db")
for n in range(700):
    outbox.send({{"n": n}}, key=f"k{{n % 10}}", headers={{"raw": b"\\xff"}})
os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGKILL
    with topic.outbox(tmp_path / "out.db") as outbox:
        assert outbox.pending() == 700
        cluster.start()
        until(lambda: not outbox.pending())
    messages = take(topic, 700)
    assert sorted(set(numbers(messages))) == list(range(700))
    assert in_key_order(numbers(messages))
    assert messages[0].headers["raw"] == b"\xff"


def test_an_event_exists_only_if_the_callers_transaction_commits(topic, tmp_path):
    with topic.outbox(tmp_path / "shop.db") as outbox:
        shop = sqlite3.connect(tmp_path / "shop.db")
        outbox.send({"n": 1}, id="rolled-back", transaction=shop)
        shop.rollback()
        outbox.send({"n": 2}, id="committed", transaction=shop)
        shop.commit()
        with pytest.raises(InputError, match="not on the outbox's file"):
            outbox.send({"n": 3}, transaction=sqlite3.connect(tmp_path / "other.db"))
        outbox.flush()
    assert owed(topic) == ["committed"]


@lanes("rabbitmq-keyed")
def test_a_refused_event_stays_and_holds_its_key_back(make_topic, tmp_path):
    topic = make_topic(groups=[])
    with topic.outbox(tmp_path / "out.db", timeout=2) as outbox:
        for n in range(20):
            outbox.send({"n": n}, key=f"k{n % 10}")
        with pytest.raises(BrokerError, match=r"20 events are still in the outbox.*no queue takes"):
            outbox.flush()
        topic.create_group("g")
        until(lambda: not outbox.pending())
    assert in_key_order(numbers(take(topic, 20)))


@lanes("kafka")
def test_two_outboxes_on_one_file_send_each_event_once(topic, tmp_path):
    with topic.outbox(tmp_path / "out.db") as one, topic.outbox(tmp_path / "out.db") as two:
        for n in range(200):
            (one, two)[n % 3 == 0].send({"n": n}, key=f"k{n % 10}", id=f"{n:03}")
        one.flush()
    assert owed(topic) == [f"{n:03}" for n in range(200)]
    assert in_key_order(numbers(take(topic, 200)))
