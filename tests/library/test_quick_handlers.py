"""A quick handler takes many events for each visit to the window and the broker. No promise changes with that."""

import threading
import time

from support import ORDERED, in_key_order, lanes, numbers, owed, running, send, take, until

from brokerlab import Retry

MANY = 6000


@lanes("rabbitmq-classic", "rabbitmq-quorum")
def test_the_prefetch_rises_for_a_quick_handler_and_falls_for_a_slow_one_with_nothing_sent_twice(topic, monkeypatch):
    for name in ("_QUICK_RATE", "_SLOW_RATE"):  # any progress is quick, so that the machine's speed does not matter
        monkeypatch.setattr(f"brokerlab.consumers.rabbitmq.queues.{name}", 1)
    send(topic, range(MANY))
    handled, seen = [], []

    def prefetch():
        return next(iter(consumer.source._subscriptions)).prefetch

    def handle(message):
        handled.append(message)
        seen.append(prefetch())
        if seen[-200:] == [2000] * 200 and "fell" not in seen:
            until(lambda: prefetch() == 64)
            seen.append("fell")

    consumer = topic.consumer("g", handle, retry=Retry(1))
    consumer.run(until_idle=True)
    assert numbers(handled) == list(range(MANY))
    assert not any("x-delivery-count" in each.headers for each in handled)
    assert {2000, 64} <= set(seen)
    assert 64 in seen[seen.index(2000) :]
    assert owed(topic) == []
    assert list(topic.dead_letters("g")) == []


@lanes(*ORDERED)
def test_a_failure_amid_quick_events_is_retried_in_place(topic):
    send(topic, range(MANY), keys=200)
    handled = []

    def handle(message):
        if message.value["n"] % 1000 == 999 and message.attempt == 1:
            raise ConnectionError
        handled.append(message.value["n"])

    with running(topic, handle, retry=Retry(delay=0.01)):
        until(lambda: len(handled) >= MANY)
    assert sorted(handled) == list(range(MANY))
    assert in_key_order(handled, 200)


@lanes("kafka", "rabbitmq-quorum", "rabbitmq-stream")
def test_a_stop_amid_quick_events_takes_effect_after_the_present_one(topic):
    send(topic, range(MANY), keys=200)
    handled = []
    consumer = topic.consumer("g", lambda message: (handled.append(message), len(handled) == 3001 and consumer.stop()))
    consumer.run()
    assert len(handled) == 3001
    assert sorted(numbers(handled + take(topic, MANY - 3001))) == list(range(MANY))


@lanes("kafka")
def test_what_came_before_a_hung_handler_is_committed(topic):
    send(topic, range(MANY), keys=200)
    handled, released = [], threading.Event()
    with running(topic, lambda message: (handled.append(message), len(handled) == 3001 and released.wait(60))):
        until(lambda: topic.backlog("g") == MANY - 3000)
        time.sleep(0.3)
        assert topic.backlog("g") == MANY - 3000
        released.set()
