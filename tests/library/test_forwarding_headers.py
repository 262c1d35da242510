"""An event's key and headers can be sent on as they came, from any lane to any lane. So can a tombstone."""

from contextlib import closing
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from support import ALL_LANES, QUEUES, quick_on, slow, take

from brokerlab import BytesCodec, InputError, JsonCodec, Topic
from brokerlab.producers.packing import TOMBSTONE, Packer
from brokerlab.transport.record import BinaryKey

LONG_KEY = (2**63 + 200).to_bytes(8)
HEADERS = {
    "text": "é",
    "raw": b"\xff\x00",
    "nothing": None,
    "number": 2**40,
    "ratio": 0.5,
    "price": Decimal("1.50"),
    "flag": True,
    "when": datetime(2026, 1, 1, tzinfo=UTC),
    "table": {"a": [1, "b"], "c": None},
    "array": [b"x", 2],
}
AS_TEXT = {
    "text": "é",
    "raw": "\\xff\x00",
    "nothing": None,
    "number": "1099511627776",
    "ratio": "0.5",
    "price": "1.50",
    "flag": "true",
    "when": "2026-01-01T00:00:00+00:00",
    "table": '{"a": [1, "b"], "c": null}',
    "array": '["x", 2]',
}
ROUND_TRIP = [*zip(ALL_LANES, [*ALL_LANES[1:], ALL_LANES[0]], strict=True)]


def pack(value=b"", key=None, headers=None):
    return Packer(BytesCodec(), 10**6).pack(value, key, None, headers)


@pytest.mark.parametrize(
    ("lane", "onward_lane", "through_outbox"),
    [
        ("rabbitmq-stream", "kafka", True),
        ("kafka", "rabbitmq-quorum", False),
        ("rabbitmq-quorum", "rabbitmq-classic", True),
    ]
    + [slow(source, target, False) for source, target in ROUND_TRIP],
)
def test_an_event_is_sent_on_with_its_key_and_headers(topic, addresses, onward_lane, through_outbox, tmp_path):
    with topic.producer() as producer:
        producer.send(1, key=LONG_KEY, headers=HEADERS, priority=7)
    (first,) = take(topic, 1)
    name = f"{topic.name}-onward"
    with closing(
        Topic(name, onward_lane, groups=["g"], shards=1, codec=JsonCodec(), group_prefix=name, **addresses)
    ) as onward:
        with onward.outbox(tmp_path / "out.db") if through_outbox else onward.producer() as producer:
            producer.send(first.value, key=first.key, headers=first.headers)
        (second,) = take(onward, 1)
    for message in (first, second):
        assert message.key_bytes == LONG_KEY
        assert {name: message.header(name) for name in HEADERS} == AS_TEXT
    assert "brokerlab-priority" not in second.headers
    if topic.promises.name in QUEUES and onward_lane in QUEUES:
        assert {name: second.headers[name] for name in HEADERS} == HEADERS


@quick_on("kafka", "rabbitmq-keyed")
def test_a_tombstone_differs_from_an_empty_value(make_topic, tmp_path):
    topic = make_topic(codec=BytesCodec())
    for way in (topic.producer, lambda: topic.outbox(tmp_path / "out.db")):
        with way() as producer:
            producer.send(b"", key="k")
            producer.delete("k", headers={"why": "gone"})
    got = [(each.key, each.value, each.header("why")) for each in take(topic, 4)]
    assert got == [("k", b"", None), ("k", None, "gone")] * 2


def test_what_the_last_hop_added_is_left_out():
    added = ["brokerlab-time", "brokerlab-priority", "brokerlab-tombstone", "brokerlab-dlt-redriven-from", "x-death"]
    added += ["x-stream-offset", "x-delivery-count", "x-acquired-count", "x-first-death-queue", "x-last-death-reason"]
    headers = dict.fromkeys(added, 1) | {"CC": ["elsewhere"], "x-trace": "kept", b"\xff": "kept too"}
    assert pack(headers=headers).headers == [("x-trace", "kept"), ("\\xff", "kept too")]


def test_a_table_that_is_changed_after_the_send_goes_as_it_was():
    table = {"n": [1]}
    record = pack(headers={"table": table})
    table["n"].append(2)
    assert record.headers == [("table", {"n": [1]})]


@pytest.mark.parametrize("key", [LONG_KEY, BinaryKey.of(LONG_KEY)], ids=["bytes", "as received"])
def test_a_binary_key_goes_as_its_bytes(key):
    assert pack(key=key).key == LONG_KEY


@pytest.mark.parametrize(
    "value", [object(), float("nan"), 2**64, {1: 2}, ["\ud800"], {1}], ids=lambda each: type(each).__name__
)
def test_a_header_that_no_broker_could_carry_is_refused(value):
    with pytest.raises(InputError, match="the header h cannot carry"):
        pack(headers={"h": value})


def test_a_table_counts_towards_the_size_limit():
    with pytest.raises(InputError, match="the limit is 32,000"):
        pack(headers={"h": {"long": "x" * 40_000}})


def test_a_tombstone_needs_a_key():
    with pytest.raises(InputError, match="needs the key"):
        pack(TOMBSTONE)
