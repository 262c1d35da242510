"""Where a group starts, and rewinding it."""

import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest
from support import KIP_848, LOGS, QUEUES, lanes, numbers, running, send, take, until

from brokerlab import InputError
from brokerlab.transport.amqp import Channel

REPLAYING = pytest.mark.parametrize(("lane", "settings"), [(name, {}) for name in LOGS] + [("kafka", KIP_848)])


def read(topic, group, **options):
    seen = []
    topic.consumer(group, seen.append, **options).run(until_idle=True)
    return numbers(seen)


@REPLAYING
def test_a_new_group_starts_exactly_where_it_is_told(make_topic, settings):
    topic = make_topic(shards=1, groups=[], kafka_settings=settings)
    send(topic, range(50), keys=1)
    time.sleep(0.01)
    between = datetime.now(UTC)
    time.sleep(0.01)
    send(topic, range(50, 100), keys=1)
    assert read(topic, "start") == list(range(100))
    assert read(topic, "offset", start={0: 37}) == list(range(37, 100))
    assert read(topic, "time", start=between) == list(range(50, 100))
    assert read(topic, "future", start=between + timedelta(days=1)) == []
    topic.create_group("end", "end")
    send(topic, [100])
    assert read(topic, "end") == [100]


@REPLAYING
def test_only_a_rewind_moves_a_group_and_only_while_it_is_stopped(make_topic, settings):
    topic = make_topic(shards=1, kafka_settings=settings)
    send(topic, range(10), keys=1)
    assert read(topic, "g", start="end") == list(range(10))
    assert read(topic, "g", start={0: 2}) == []
    assert read(topic, "g", start={0: 6}, rewind=True) == [6, 7, 8, 9]
    topic.rewind("g")
    assert topic.backlog("g") == 10
    seen = []
    with running(topic, seen.append):
        until(lambda: len(seen) == 10)
        with pytest.raises(InputError, match="is running"):
            topic.rewind("g")


@lanes("rabbitmq-stream")
def test_a_member_that_starts_just_as_a_rewind_does_is_noticed(make_topic, monkeypatch):
    topic, seen, call = make_topic(shards=1), [], Channel.call
    send(topic, range(10), keys=1)

    def start_a_member_first(channel, method, *arguments, **options):
        if method == "basic_consume":
            monkeypatch.undo()
            stack.enter_context(running(topic, seen.append))
            until(lambda: len(seen) == 10)
        return call(channel, method, *arguments, **options)

    with ExitStack() as stack:
        monkeypatch.setattr(Channel, "call", start_a_member_first)
        with pytest.raises(InputError, match="is running"):
            topic.rewind("g")
    assert numbers(seen) == list(range(10))


@lanes(*LOGS)
@pytest.mark.parametrize(("start", "cause"), [({0: 4}, "no offset 4: give 0 to 3"), ({1: 0}, "no shard 1")])
def test_a_position_that_does_not_exist_is_refused(make_topic, start, cause):
    topic = make_topic(shards=1)
    send(topic, range(3))
    with pytest.raises(InputError, match=cause):
        topic.create_group("late", start)
    assert topic.create_group("late", {0: 1})


@lanes(*QUEUES, "kafka-share")
@pytest.mark.parametrize("start", [{0: 0}, datetime(2026, 1, 1, tzinfo=UTC)])
def test_a_lane_that_cannot_replay_says_so(topic, start):
    with pytest.raises(InputError, match="cannot replay from an offset or a time"):
        topic.consumer("late", print, start=start)


@lanes(*QUEUES)
def test_a_queue_cannot_be_rewound(topic):
    with pytest.raises(InputError, match="cannot be rewound"):
        topic.rewind("g")


@lanes("kafka-share")
def test_a_share_group_replays_from_the_start_and_cannot_tell_its_backlog(topic):
    send(topic, range(20))
    assert len(take(topic, 20, "late")) == 20
    assert topic.backlog("late") is None
    topic.rewind("late")
    assert sorted(numbers(take(topic, 20, "late"))) == list(range(20))
