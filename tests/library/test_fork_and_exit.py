"""Producers in a process that forks, or that ends without closing them. Each test runs a program of its own."""

import subprocess
import sys
import textwrap

import pytest
from support import lanes, owed, quick_on

PREAMBLE = """
import gc, multiprocessing, os, signal, sys, time
from brokerlab import JsonCodec, Topic

def in_child(action):
    '''The child ends as a program does, through the interpreter's shutdown.'''
    if not (pid := os.fork()):
        action()
        gc.collect()
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0
"""


@pytest.fixture
def run(topic, addresses, tmp_path):
    """Runs a program in which `topic` is the test's, and returns what it wrote."""

    def run_program(body, status=0, **options):
        options = {"groups": ["g"], "shards": 2, "group_prefix": topic.name, **addresses, **options}
        opening = f"topic = Topic({topic.name!r}, {topic.promises.name!r}, codec=JsonCodec(), **{options!r})\n"
        command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PREAMBLE + opening + textwrap.dedent(body)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=90)
        assert done.returncode == status, done.stderr
        return done

    return run_program


@quick_on("kafka", "rabbitmq-keyed")
def test_what_is_never_closed_is_flushed_at_the_exit(run, topic):
    done = run("""
        def dropped():
            topic.producer().send(0, id="dropped")
        dropped()
        producer, outbox = topic.producer(), topic.outbox("out.db")
        outbox.send(0, id="outbox")
        for n in range(300):
            producer.send(n, key="k", id=str(n))
    """)
    assert done.stderr == ""
    assert owed(topic) == sorted(["dropped", "outbox", *map(str, range(300))])


@lanes("kafka", "rabbitmq-classic")
@quick_on("rabbitmq-classic")
def test_a_failure_at_the_exit_goes_to_stderr(run):
    body = "producer = topic.producer(); producer.send(0, id='doomed'); sys.exit(4)"
    done = run(body, status=4, groups=[], topic_config={"cleanup.policy": "compact"})
    assert "never closed" in done.stderr
    assert "doomed (refused)" in done.stderr


@lanes("kafka", "rabbitmq-quorum")
def test_the_exit_waits_no_longer_than_the_timeout(breakable, cluster, run):
    done = run(f"""
        producer = topic.producer(timeout=1)
        os.killpg({cluster.children["node-0"].pid}, signal.SIGSTOP)
        producer.send(0, id="late")
    """)
    assert "late (" in done.stderr


@quick_on("kafka", "rabbitmq-keyed")
def test_a_producer_and_its_topic_work_on_both_sides_of_a_fork(run, topic):
    done = run(
        """
        producer = topic.producer(max_lag=("g", 1000) if topic.promises.tells_backlog else None)
        def send():
            print(producer.send(0), flush=True)
        def use_everything():
            send()
            with topic.producer() as own:
                print(own.send(0), flush=True)
            in_child(send)
        def forget_everything():
            global producer, topic
            producer.close()
            topic.close()
            producer = topic = None
        send()  # still open at the forks, and only the parent's to deliver
        in_child(use_everything)
        in_child(forget_everything)
        worker = multiprocessing.get_context("fork").Process(target=send)
        worker.start()
        worker.join()
        send()
        producer.close()
        """,
        kafka_settings={"linger.ms": 2000},
    )
    assert done.stderr == ""
    assert len(set(ids := done.stdout.split())) == 6
    assert owed(topic) == sorted(ids)


@lanes("kafka", "rabbitmq-keyed")
@quick_on("rabbitmq-keyed")
def test_children_share_an_outbox_that_is_relaying_and_never_repeat_an_id(run, topic):
    done = run("""
        outbox = topic.outbox("out.db")
        def send():
            for n in range(10):
                print(outbox.send(n, key=f"k{n}"), flush=True)
        for _ in range(3):
            send()
            in_child(send)
        outbox.flush()
    """)
    assert done.stderr == ""
    assert len(set(ids := done.stdout.split())) == 60
    assert set(owed(topic)) == set(ids)


@lanes("rabbitmq-classic")
def test_a_child_takes_over_the_relaying_from_a_parent_that_is_killed_in_its_turn(run, topic):
    done = run(
        """
        import threading
        parent, relaying = os.getpid(), threading.Event()
        def stay_in_turn(_):
            if os.getpid() == parent:
                relaying.set()
                time.sleep(60)
        outbox = topic.outbox("out.db", on_receipt=stay_in_turn)
        outbox.send(0, id="parent")
        relaying.wait()
        if os.fork():
            os.kill(parent, signal.SIGKILL)
        outbox.send(0, id="child")
        outbox.flush()
        """,
        status=-9,
    )
    assert done.stderr == ""
    assert owed(topic) == ["child", "parent"]
