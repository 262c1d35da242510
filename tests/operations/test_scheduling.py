"""The scenario `schedule` kills schedulers. This holds the calendar, and the command."""

import json
import signal
from datetime import UTC, datetime, timedelta
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BROKERLAB, cli, json_lines, lanes, started, take, until

from brokerlab import InputError, Message
from brokerlab.operations.scheduling import Schedule, fan_out

SPRING, AUTUMN = datetime(2026, 3, 28, 22, tzinfo=UTC), datetime(2026, 10, 24, 22, tzinfo=UTC)


def ticks(cron, after, count):
    return list(islice(Schedule("s", cron, "Europe/Berlin").ticks(after), count))


@pytest.mark.parametrize(
    ("cron", "after", "hours"),
    [
        ("30 2 * * *", SPRING, [3, 26.5]),  # 02:30 does not exist, so it runs at 03:00
        ("30 2 * * *", AUTUMN, [2.5, 27.5]),  # 02:30 comes twice, and it runs at the first
        ("0 * * * *", SPRING, [1, 2, 3, 4, 5]),
        ("0 * * * *", AUTUMN, [1, 2, 3, 4, 5]),
    ],
)
def test_a_daily_job_runs_once_across_a_clock_change_and_an_hourly_one_each_real_hour(cron, after, hours):
    assert ticks(cron, after, len(hours)) == [after + timedelta(hours=each) for each in hours]


@given(
    st.sampled_from(["30 2 * * *", "0,45 1-3 * * *", "*/20 * * * *", "15 * * * *"]),
    st.sampled_from([SPRING, AUTUMN]),
    st.integers(0, 9 * 60),
)
def test_a_scheduler_finds_the_same_ticks_whenever_it_starts(cron, night, minutes):
    start = night + timedelta(minutes=minutes)
    assert ticks(cron, start, 3) == [each for each in ticks(cron, night, 40) if each > start][:3]


@pytest.mark.parametrize(
    ("given_", "cause"),
    [
        (("s", "61 * * * *"), "bad cron"),
        (("s", "* * * * *", "Mars/Olympus"), "time zone"),
        (("a/b", "* * * * *"), "name"),
    ],
)
def test_a_bad_schedule_is_refused(given_, cause):
    with pytest.raises(InputError, match=cause):
        Schedule(*given_)


@lanes("rabbitmq-keyed")
def test_a_job_that_comes_again_fans_out_under_the_same_ids(topic):
    keys = ["a", "b" * 300]
    with topic.producer() as producer:
        for _ in range(2):
            fan_out(producer, Message("s@1", "s", {"tick": 1}, "g"), keys)
    assert len({(each.id, each.key) for each in take(topic, 2)}) == 2
    assert topic.backlog("g") <= 2


def test_the_command_catches_up_as_far_as_it_may_and_leaves_on_sigterm(tmp_path, env):
    where = ["--lane", "rabbitmq-quorum", "--topic", "ticks", "--group", "g"]
    (tmp_path / "state").write_text(json.dumps({"format": 1, "last": "2020-01-01T00:00:00+00:00"}))
    command = ["schedule", "s", "* * * * * *", *where, "--catch-up", 20, "--state", tmp_path / "state"]
    began = datetime.now(UTC)
    with started([BROKERLAB, *command], tmp_path, env) as child:
        until(lambda: child.log.read_text().count("confirmed") > 22)
        child.signal(signal.SIGTERM)
        assert child.wait(30) == 0
    assert "too old" in child.log.read_text()
    jobs = json_lines(cli("consume", *where, "--until-idle", env=env).stdout)
    times = [datetime.fromisoformat(each["value"]["tick"]) for each in jobs]
    assert times == [times[0] + timedelta(seconds=n) for n in range(len(times))]
    assert times[0] > began - timedelta(seconds=20)
    assert jobs[0]["id"] == f"s@{jobs[0]['value']['tick']}"
    (tmp_path / "state").write_text("{")
    assert "not a scheduler's state" in cli(*command, env=env, status=2).stderr
