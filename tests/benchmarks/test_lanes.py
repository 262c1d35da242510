"""Run by `make bench`. Under `make test` each case runs once, small, and its time is not looked at."""

import itertools
import time

from support import in_key_order, lanes, send

from brokerlab import order_codec
from brokerlab.workloads.orders import generate


@lanes("kafka", "rabbitmq-quorum")
def test_produce(benchmark, make_topic):
    events = list(generate(20_000 if benchmark.enabled else 200, 1))
    receipts = []

    def produce(producer):
        for event in events:
            producer.send(event.value, key=event.key, id=event.id)
        producer.flush()

    with make_topic(codec=order_codec(), shards=6).producer(on_receipt=receipts.append) as producer:
        benchmark.pedantic(produce, [producer], rounds=5, warmup_rounds=1)
    assert len(receipts) == len(events) * (6 if benchmark.enabled else 1)
    benchmark.extra_info["events"] = len(events)


@lanes("kafka", "rabbitmq-keyed")
def test_concurrency_32_against_one_at_a_time(benchmark, make_topic, lane, report):
    """A 10 ms handler, one shard and 200 keys. Each rate runs from the first handler's start to the last's end."""
    topic = make_topic(shards=1)
    counter = itertools.count()

    def rate(concurrency, count):
        send(topic, itertools.islice(counter, count), keys=200)
        starts, done = [], []

        def handle(message):
            starts.append(time.perf_counter())
            time.sleep(0.01)
            done.append((message.value["n"], time.perf_counter()))
            if len(done) == count:
                consumer.stop()

        consumer = topic.consumer("g", handle, concurrency=concurrency)
        consumer.run()
        assert len({n for n, _ in done}) == len(done) == count
        assert in_key_order([n for n, _ in done], 200)
        return count / (done[-1][1] - starts[0])

    scale = 20 if benchmark.enabled else 1
    single = rate(1, 20 * scale)
    report(f"{lane}: concurrency 32 against 1", benchmark.pedantic(rate, [32, 400 * scale]) / single)
