"""A consumer that holds, or that skips what the broker removed, says so in its metrics and in `watch`."""

import json
import threading

from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient
from support import ALL_LANES, cli, lanes, quick_on, running, scrape, send, take, until

from brokerlab import Retry
from brokerlab.operations.metrics import Metrics


@quick_on("kafka")
@lanes(*(each for each in ALL_LANES if each != "kafka-share"))
def test_a_hold_shows_while_it_lasts(make_topic, lane, env):
    name = make_topic().name
    topic, back = make_topic(group_prefix="", groups=[name]), threading.Event()
    send(topic, range(30))
    watch = ["watch", "--lane", lane, "--topic", name, "--group", name, "--once"]
    with Metrics(0, every=1) as metrics:
        options = {"retry": Retry(delay=0.02), "prepare": lambda consumer: metrics.consumer(topic, consumer)}
        with running(topic, lambda _: 1 / back.is_set(), name, **options):
            until(lambda: (now := scrape(metrics))["holding"] == 1 and "holding_seconds" in now)
            assert f"{name} has held for an outage for" in " ".join(cli(*watch, env=env).stdout.split())
            back.set()
            until(lambda: (now := scrape(metrics))["holding"] == 0 and "holding_seconds" not in now)
            until(lambda: scrape(metrics)["handled_total"] == 30)
            (group,) = json.loads(cli(*watch, "--json", env=env).stdout)["groups"]
    assert (group["holding_seconds"], group["dead_letters"]) == (None, 0)


@lanes("kafka")
def test_events_that_were_removed_unread_are_counted_and_logged(make_topic, addresses, caplog):
    topic = make_topic(shards=1)
    send(topic, range(10))
    take(topic, 10)
    send(topic, range(10, 100))
    admin = AdminClient({"bootstrap.servers": addresses["kafka"]})
    for future in admin.delete_records([TopicPartition(topic.name, 0, 70)]).values():
        future.result()
    with Metrics(0) as metrics, running(topic, id, prepare=lambda consumer: metrics.consumer(topic, consumer)):
        until(lambda: scrape(metrics)["handled_total"] == 30)
        assert scrape(metrics)["skipped_total"] == 60
    assert "skips 60 events of shard 0" in caplog.text
