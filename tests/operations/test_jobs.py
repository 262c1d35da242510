"""Job status, on a real Valkey."""

import threading
import time
from datetime import timedelta

import pytest
from support import lanes, running, until

from brokerlab import InputError, Retry
from brokerlab.operations.jobs import Job, Jobs
from brokerlab.operations.progress import report_progress

BOTH = ("kafka", "rabbitmq-quorum")


@pytest.fixture
def jobs(topic, valkey):
    with Jobs(topic, "g", valkey.address) as jobs:
        yield jobs


@pytest.fixture
def producer(topic):
    with topic.producer() as producer:
        yield producer


@lanes(*BOTH)
def test_a_job_is_accepted_runs_with_progress_and_stays_done(topic, jobs, producer):
    go_on, calls = threading.Event(), []

    def work(message):
        calls.append(message.id)
        report_progress(0.5)
        go_on.wait(60)
        return {"double": 2 * message.value}

    job = jobs.submit(producer, 21, key="k")
    assert (jobs.status(job), jobs.status("other")) == (Job(job, "accepted"), None)
    with pytest.raises(TimeoutError):
        jobs.wait(job, 0.05)
    with running(topic, work, prepare=jobs.track):
        until(lambda: jobs.status(job) == Job(job, "running", 0.5))
        go_on.set()
        done = jobs.wait(job, 60)
        assert (done.state, done.result, done.seconds > 0) == ("done", {"double": 42}, True)
        jobs.submit(producer, 5, key="k", id=job)
        last = jobs.submit(producer, 1, key="k")
        jobs.wait(last, 60)
    assert jobs.status(job) == done
    assert calls == [job, last]


@lanes(*BOTH)
def test_a_job_fails_with_its_reason_after_its_last_attempt_and_only_success_moves_it_on(topic, jobs, producer):
    states, mended = [], threading.Event()

    def work(message):
        states.append(jobs.status(message.id).state)
        if not mended.is_set():
            raise KeyError("price")

    job = jobs.submit(producer, 1)
    with running(topic, work, retry=Retry(delay=0), prepare=jobs.track):
        assert jobs.wait(job, 60) == Job(job, "failed", reason="KeyError: 'price'")
        mended.set()
        until(lambda: topic.redrive("g"))
        until(lambda: jobs.status(job).state == "done")
    assert states == ["running"] * 3 + ["failed"]


@lanes("kafka")
def test_a_stored_entry_of_format_1_is_read_and_kept(topic, jobs):
    stored = '{"id": "j", "state": "done", "progress": 1.0, "result": 7, "seconds": 0.5, "reason": null}'
    jobs._valkey.hset(f"brokerlab:job:1:kafka:{topic.name}:g:j", mapping={"rank": 3, "job": stored})
    jobs.accept(["j"])
    assert jobs.status("j") == Job("j", "done", 1.0, 7, 0.5)


@lanes("rabbitmq-quorum")
def test_an_entry_expires(topic, valkey, producer):
    with Jobs(topic, "g", valkey.address, expiry=timedelta(seconds=1)) as jobs:
        job = jobs.submit(producer, 1)
        until(lambda: jobs.status(job) is None, 20)


@lanes(*BOTH)
def test_an_outage_of_valkey_loses_no_event_and_no_result(topic, jobs, producer, valkey):
    calls = []

    def work(message):
        calls.append(message.value)
        if message.value == 0:
            valkey.kill(0)
        return message.value

    ids = [jobs.submit(producer, 0, key="k")]
    with running(topic, work, retry=Retry(1), prepare=jobs.track):
        until(lambda: not valkey.running(0))
        ids += [jobs.submit(producer, n, key="k") for n in (1, 2)]
        time.sleep(2.5)  # the outage
        valkey.start()
        assert [jobs.wait(each, 60).result for each in ids] == [0, 1, 2]
    assert calls == [0, 1, 2]
    assert list(topic.dead_letters("g")) == []


@lanes("kafka")
def test_a_bad_address_is_refused_without_its_password(topic):
    with pytest.raises(InputError) as caught:
        Jobs(topic, "g", "http://user:secret@127.0.0.1")
    assert "secret" not in str(caught.value)
