"""Consumers that join, leave and die, in real processes."""

import signal
from collections import Counter

import pytest
from support import (
    ALL_LANES,
    KIP_848,
    ORDERED,
    QUICK_SESSION,
    Processes,
    in_key_order,
    lanes,
    owed,
    quick_on,
    send,
    until,
)

from brokerlab.lanes.registry import LANES

PROTOCOLS = [(name, QUICK_SESSION) for name in ORDERED] + [("kafka", KIP_848)]


@quick_on("kafka", "rabbitmq-keyed")
@pytest.mark.parametrize("concurrency", [1, 16])
def test_sigterm_finishes_the_work_in_hand_and_nothing_repeats(topic, addresses, tmp_path, concurrency):
    send(topic, range(1500), keys=50)
    body = "time.sleep(0.02 if n % 50 == 0 else 0.001)\nnote(n)"
    with Processes(topic, addresses, tmp_path, body) as processes:
        for goal in (200, 500, 800, 1500):
            process = processes.start(concurrency=concurrency)
            until(lambda: processes.handled(process) and len(processes.handled()) >= goal)  # noqa: B023
            process.terminate()
            assert process.wait(60) == 0
            if len(processes.handled()) >= 1500:
                break
        assert sorted(processes.handled()) == list(range(1500))
        assert in_key_order(processes.handled(), 50) or not topic.promises.ordered
    assert owed(topic) == []


@lanes("kafka", "rabbitmq-quorum")
@pytest.mark.parametrize("options", [{"concurrency": 4}, {"commit": "unsafe-first"}], ids=str)
def test_a_sigterm_that_does_not_wake_the_main_thread_still_stops_an_idle_consumer(topic, addresses, tmp_path, options):
    send(topic, [1])
    body = (
        "import threading\n"
        "threading.Timer(0.5, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGTERM)).start()"
    )
    with Processes(topic, addresses, tmp_path, body) as processes:
        assert processes.start(**options).wait(40) == 0
    assert owed(topic) == []


def test_an_event_whose_handler_is_killed_goes_to_the_next_consumer(topic, addresses, tmp_path):
    send(topic, range(20))
    body = (
        "if n == 7 and not os.path.exists('died'):\n"
        "    open('died', 'w').close(); time.sleep(1.5); os.kill(os.getpid(), signal.SIGKILL)\n"
        "note(n)"
    )
    with Processes(topic, addresses, tmp_path, body) as processes:
        assert processes.start(concurrency=4).wait(60) == -signal.SIGKILL
        assert 7 not in processes.handled()
        processes.start()
        until(lambda: len(set(processes.handled())) == 20)
        assert in_key_order(processes.handled()) or not topic.promises.ordered


@lanes(*ORDERED)
def test_a_member_that_runs_until_idle_ends_beside_one_that_stays(topic, addresses, tmp_path):
    send(topic, range(10))
    with Processes(topic, addresses, tmp_path) as processes:
        processes.start(member=(0, 2))
        until(lambda: len(set(processes.handled())) == 10)
        assert processes.start(until_idle=True, member=(1, 2)).wait(60) == 0
        assert sorted(processes.handled()) == list(range(10))


@pytest.mark.parametrize(("lane", "settings"), PROTOCOLS)
def test_shards_move_when_a_member_joins_and_when_it_dies(make_topic, addresses, tmp_path, settings):
    topic = make_topic(shards=4)
    send(topic, range(1600), keys=40)
    body = "time.sleep(0.001 if os.path.exists('hurry') else 0.05)\nnote(n)"
    with Processes(topic, addresses, tmp_path, body, settings) as processes:
        first = processes.start(member=(1, 2))
        until(lambda: processes.handled(first))
        second = processes.start(member=(2, 2))
        until(lambda: len(processes.handled(second)) >= 20)
        so_far = len(processes.handled(first))
        until(lambda: len(processes.handled(first)) >= so_far + 5)
        assert len(processes.handled()) < 400, "the shards moved only once their prefetched events were done"
        assert max(Counter(processes.handled()).values()) == 1
        second.kill()
        (tmp_path / "hurry").touch()
        until(lambda: len(set(processes.handled())) == 1600)
        assert in_key_order(processes.handled(), 40)


@lanes(*(name for name in ALL_LANES if LANES[name].counts_deliveries))
def test_an_event_that_kills_its_process_is_set_aside_alone(make_topic, addresses, tmp_path):
    topic = make_topic(shards=1)
    send(topic, range(30))
    body = "if n == 3: os.kill(os.getpid(), signal.SIGKILL)\nnote(n)"
    with Processes(topic, addresses, tmp_path, body) as processes:
        for _ in range(8):
            process = processes.start(prefetch=10)
            until(lambda: process.poll() or (len(set(processes.handled())) == 29 and list(topic.dead_letters("g"))))  # noqa: B023
            if not process.poll():
                break
        assert set(processes.handled()) == set(range(30)) - {3}
        assert in_key_order(processes.handled()) or not topic.promises.ordered
    assert [(each.id, each.error_type) for each in topic.dead_letters("g")] == [("3", "brokerlab.ProcessDied")]
