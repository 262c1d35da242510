"""A trial runs in a process of its own, whose death costs that trial alone."""

import json
import os
import signal
import sys

import psutil
import pytest
from support import BROKERLAB, alive, cli, started, until

import brokerlab

SCENARIO = """
import json, os, pathlib, signal, sys, threading
import psutil
from brokerlab import Expect, Scenario

scenario = Scenario("native", "What does a crash cost?")

def begin(stage):
    stage.create("g")
    stage.start("g", 1)
    stage.send(stage.events)
    stage.drain()
    pathlib.Path("pids.new").write_text(json.dumps([each.pid for each in psutil.Process().children(recursive=True)]))
    os.rename("pids.new", "pids")

def abort(stage):
    begin(stage)
    os.write(2, b"rd_assert: refcnt > 0\\n")
    os.abort()

def fine(stage):
    print("said by the story")
    return Expect("nothing happens")

def hang(stage):
    begin(stage)
    stage.wait("ever", lambda: False)

scenario.variant("abort", "It aborts.", count=5, shards=1, timed=True)(abort)
scenario.variant("killed", "It is killed.", timed=True)(lambda stage: os.kill(os.getpid(), signal.SIGKILL))
scenario.variant("fine", "It ends well.", timed=True)(fine)
scenario.variant("hang", "It waits.", count=5, shards=1)(hang)
scenario.variant("own-abort", "It aborts, on its own broker.", count=5, shards=1, nodes=1)(abort)
scenario.variant("own-fine", "It ends well, on its own broker.", nodes=1)(fine)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(SCENARIO)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def await_end_of_its_children(folder):
    pids = json.loads((folder / "pids").read_text())
    assert len(pids) >= 2
    until(lambda: not any(alive(each) for each in psutil.process_iter() if each.pid in pids))


def test_a_crash_makes_one_trial_inconclusive_and_the_run_goes_on(folder, addresses, caplog):
    variants = ["mine.py:abort", "mine.py:killed", "mine.py:fine"]
    result = brokerlab.compare(*variants, lanes=["kafka"], out="run", kafka=addresses["kafka"])
    aborted, killed, fine = result.data["trials"]
    assert [each["verdict"] for each in (aborted, killed, fine)] == ["inconclusive", "inconclusive", "as-expected"]
    assert aborted["problems"] == ["the trial's process died of SIGABRT: rd_assert: refcnt > 0; see crash.log"]
    assert aborted["groups"]["g"]["handled"] == 5
    assert "SIGKILL" in killed["problems"][0]
    assert "mine.py" in (folder / "run/trials/native.abort.kafka/crash.log").read_text()
    assert "said by the story" in caplog.messages
    assert json.loads((folder / "run/result.json").read_text()) == result.data
    assert result.exit_status == 3
    await_end_of_its_children(folder)


@pytest.mark.slow
def test_a_crash_ends_the_trials_own_broker_and_the_next_gets_another(folder):
    env = os.environ | {"BROKERLAB_HOME": str(folder / "home")}
    arguments = ["mine.py:own-abort", "mine.py:own-fine", "--lane", "rabbitmq-classic", "--json"]
    result = json.loads(cli("compare", *arguments, env=env, status=3).stdout)
    assert [each["verdict"] for each in result["trials"]] == ["inconclusive", "as-expected"]
    assert result["own_brokers"]["rabbitmq"]
    await_end_of_its_children(folder)
    assert not list(folder.glob("home/scratch/run-*"))


@pytest.mark.slow
def test_ctrl_c_reaches_the_trial_in_its_process(folder, env):
    # A test run in the background ignores SIGINT, and its children would inherit that.
    heeding = "import os, sys; from signal import *; signal(SIGINT, SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"
    compare = [BROKERLAB, "compare", "mine.py:hang", "--lane", "kafka", "--out", "run"]
    with started([sys.executable, "-c", heeding, *compare], folder, env) as command:
        until((folder / "pids").exists)
        command.signal(signal.SIGINT)
        assert command.wait(60) == 130
    assert "the run was interrupted" in (folder / "run/trials/native.hang.kafka/history.jsonl").read_text()
    await_end_of_its_children(folder)
