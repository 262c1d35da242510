"""An Avro value is read as it was sent, whichever version wrote it, or else it is refused."""

import itertools
import json
import math
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from io import BytesIO
from uuid import UUID

import fastavro
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from brokerlab import AvroCodec, InputError, Undecodable, order_codec
from brokerlab.cli.common import print_json
from brokerlab.workloads.files import EventFile


def logical(kind, name, /, **more):
    return {"type": kind, "logicalType": name, **more}


def record(name="R", /, **fields):
    """A field is its type, or a tuple of its type and its default."""
    specs = (dict(zip(("type", "default"), f if isinstance(f, tuple) else (f,), strict=False)) for f in fields.values())
    return {"type": "record", "name": name, "fields": [{"name": n, **s} for n, s in zip(fields, specs, strict=True)]}


def array(items):
    return {"type": "array", "items": items}


def mapping(values):
    return {"type": "map", "values": values}


def enum(*symbols, name="E", **more):
    return {"type": "enum", "name": name, "symbols": list(symbols), **more}


MILLIS, MICROS = logical("long", "timestamp-millis"), logical("long", "timestamp-micros")
LOCAL, DATE = logical("long", "local-timestamp-millis"), logical("int", "date")
MONEY, TIME = logical("bytes", "decimal", precision=9, scale=2), logical("int", "time-millis")
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
LEAVES = [  # a type, a default as a schema spells it, and the value that it stands for
    (MONEY, "d", Decimal("1.00")),
    (logical("fixed", "decimal", name="?", size=2, precision=4, scale=1), "\xff\xff", Decimal("-0.1")),
    (MILLIS, 1000, EPOCH + timedelta(seconds=1)),
    (MICROS, -1, EPOCH - timedelta(microseconds=1)),
    (LOCAL, 0, datetime(1970, 1, 1)),
    (logical("long", "local-timestamp-micros"), 1, datetime(1970, 1, 1, microsecond=1)),
    (DATE, 1, date(1970, 1, 2)),
    (TIME, 1000, time(second=1)),
    (logical("long", "time-micros"), 1, time(microsecond=1)),
    (logical("string", "uuid"), str(UUID(int=7)), UUID(int=7)),
    (logical("fixed", "duration", name="?", size=12), "\0\0\0\0\2\0\0\0\0\0\0\0", timedelta(days=2)),
    (logical("long", "unheard-of"), 5, 5),
    ("bytes", "\xff\0", b"\xff\0"),
    ({"type": "fixed", "name": "?", "size": 1}, "\xe9", b"\xe9"),
    ("float", 0.1, 0.10000000149011612),
    ("double", 1, 1.0),
    ("double", "Infinity", math.inf),
    ("string", "é", "é"),
    (enum("a", "b", name="?"), "b", "b"),
]
NESTINGS = {  # how each wraps a type, and how it wraps a value of that type
    "array": (array, lambda value: [value]),
    "map": (mapping, lambda value: {"k": value}),
    "record": (lambda kind: record("?", inner=kind), lambda value: {"inner": value}),
    "union": (lambda kind: kind if isinstance(kind, list) else [kind, "null"], lambda value: value),
}
nestings = st.lists(st.sampled_from(list(NESTINGS)), max_size=4)
few = settings(max_examples=25)


def nest(path, kind, *values):
    for step in path:
        wrap_type, wrap_value = NESTINGS[step]
        kind, values = wrap_type(kind), [wrap_value(each) for each in values]
    numbers = itertools.count()
    named = "".join(f'{part}"N{next(numbers)}"' for part in json.dumps(kind).split('"?"')).rpartition('"N')[0]
    return json.loads(named), *values


def same(one, other):
    """1 equals 1.0 and Decimal(1), which would hide a change of type."""
    return repr(one) == repr(other)


# Defaults


@pytest.mark.parametrize("leaf", LEAVES, ids=lambda leaf: repr(leaf[2]))
@few
@given(path=nestings)
def test_a_default_gives_the_value_that_a_new_event_would(leaf, path):
    kind, default, value = nest(path, *leaf)
    old, whole = record(n="long"), {"n": 1, "added": value}
    new = AvroCodec(record(n="long", added=(kind, default)), versions=[old])
    assert same(new.decode(AvroCodec(old).encode({"n": 1})), whole)
    assert new.encode({"n": 1}) == new.encode(whole)
    assert same(new.decode(new.encode(whole)), whole)


def test_defaults_are_filled_in_at_any_depth_and_are_not_shared():
    def version(**added):
        return array(["null", record("Line", n="long", **added)])

    tax = record("Tax", rate=(MONEY, "\5"), marks=(array("bytes"), ["a"]))
    new = AvroCodec(version(tax=(tax, {}), again=("Tax", {"rate": "\6"})), versions=[version()])
    body = AvroCodec(version()).encode([None, {"n": 1}])
    new.decode(body)[1]["tax"]["marks"].clear()
    taxes = [{"rate": Decimal(rate), "marks": [b"a"]} for rate in ("0.05", "0.06")]
    assert same(new.decode(body), [None, {"n": 1, "tax": taxes[0], "again": taxes[1]}])
    assert new.decode(new.encode([None, {"n": 1}])) == new.decode(body)


@pytest.mark.parametrize(
    ("kind", "default", "value"),
    [(["double", "null"], None, None), (["null", MILLIS], 0, EPOCH), (["bytes", "string"], "a", b"a")],
)
def test_a_unions_default_is_of_the_first_branch_that_it_fits(kind, default, value):
    new = AvroCodec(record(added=(kind, default)), versions=[record()])
    assert same(new.decode(AvroCodec(record()).encode({})), {"added": value})
    assert same(new.decode(new.encode({})), {"added": value})


def test_a_default_that_is_no_value_matters_only_to_a_version_that_needs_it():
    schema = record(id=(logical("string", "uuid"), ""))
    assert AvroCodec(schema).decode(AvroCodec(schema).encode({"id": UUID(int=1)})) == {"id": UUID(int=1)}
    with pytest.raises(InputError, match="id, whose default '' is no value"):
        AvroCodec(schema, versions=[record()])


def test_a_schema_that_fastavro_has_parsed_is_taken_and_left_as_it_was():
    parsed = fastavro.parse_schema(record(tip=(MONEY, "d")))
    before = repr(parsed)
    assert AvroCodec(parsed).encode({}) == AvroCodec(record(tip=MONEY)).encode({"tip": Decimal(1)})
    assert repr(parsed) == before


# Versions


@pytest.mark.parametrize(
    "pair",
    [
        (MILLIS, MICROS),
        (MILLIS, LOCAL),
        (MILLIS, "long"),
        (DATE, TIME),
        (MONEY, MONEY | {"scale": 3}),
        (MONEY, "bytes"),
        (logical("string", "uuid"), "string"),
    ],
    ids=str,
)
@few
@given(path=nestings, swap=st.booleans())
def test_two_schemas_that_differ_only_in_a_logical_type_are_refused(pair, path, swap):
    one, other = (record(at=nest(path, kind)[0]) for kind in pair[:: -1 if swap else 1])
    for own, listed in [
        (one, {"versions": [other]}),
        (one, {"others": [other]}),
        (record(), {"versions": [one, other]}),
    ]:
        with pytest.raises(InputError, match=r"no event tells it apart: at.* is written as .* new name"):
            AvroCodec(own, **listed)


@pytest.mark.parametrize(
    ("written", "read", "cause"),
    [
        ("string", "long", "written as string.* and read as long"),
        ("long", "int", "written as long.* and read as int"),
        (["null", "long"], ["null", "string"], "written as null or long"),
        ("int", MILLIS, "written as int and read as timestamp-millis"),
        (DATE, "long", "written as date and read as long"),
        (enum("a"), enum("b"), "no symbol"),
        (record("A"), record("B"), "written as A.* and read as B"),
        (record("A"), record("A", must="long"), "must, which has no default"),
        ({"type": "fixed", "name": "F", "size": 1}, {"type": "fixed", "name": "F", "size": 2}, r"F\(1\)"),
        (MONEY, MONEY | {"precision": 4}, r"decimal\(9, 2\) and read as decimal\(4, 2\)"),
    ],
    ids=str,
)
@few
@given(path=nestings)
def test_a_version_that_cannot_be_resolved_is_refused(written, read, cause, path):
    with pytest.raises(InputError, match=rf"versions\[0\] cannot be read as the schema.*{cause}"):
        AvroCodec(record(f=nest(path, read)[0]), versions=[record(f=nest(path, written)[0])])


@pytest.mark.parametrize(
    ("written", "read", "sent", "value"),
    [
        ("int", "double", 1, 1.0),
        ("string", "bytes", "a", b"a"),
        ("long", ["null", "long"], 1, 1),
        (["null", "long"], "long", 1, 1),
        (["long", "string"], ["long"], 1, 1),
        (enum("a", "b"), enum("a"), "a", "a"),
        (enum("b"), enum("a", default="a"), "b", "a"),
        (record("A", n="int", more="int"), record("A", n="int"), {"n": 1, "more": 2}, {"n": 1}),
        (record("A"), record("B") | {"aliases": ["A"]}, {}, {}),
        (MONEY | {"precision": 4}, MONEY, Decimal("1.50"), Decimal("1.50")),
    ],
    ids=str,
)
@few
@given(path=nestings)
def test_a_version_that_can_be_resolved_is_read(written, read, sent, value, path):
    (written, sent), (read, value) = nest(path, written, sent), nest(path, read, value)
    body = AvroCodec(record(f=written)).encode({"f": sent})
    assert same(AvroCodec(record(f=read), versions=[record(f=written)]).decode(body), {"f": value})


def test_a_field_may_change_its_unit_with_its_name():
    old, new = record(at=MILLIS), record(at_micros=MICROS)
    new["fields"][0]["aliases"] = ["at"]
    moment = datetime(2026, 1, 1, tzinfo=UTC)
    assert AvroCodec(new, versions=[old]).decode(AvroCodec(old).encode({"at": moment})) == {"at_micros": moment}


def test_an_old_reader_may_list_a_new_symbol_and_refuses_only_the_events_that_use_it():
    old, new = record(kind=enum("a")), record(kind=enum("a", "b"))
    with pytest.raises(Undecodable):
        AvroCodec(old, versions=[new]).decode(AvroCodec(new).encode({"kind": "b"}))


def test_versions_of_a_recursive_record_are_compared():
    old = record(next=["null", "R"])
    new = AvroCodec(record(next=["null", "R"], at=(DATE, 0)), versions=[old])
    last = {"next": None, "at": date(1970, 1, 1)}
    assert new.decode(AvroCodec(old).encode({"next": {"next": None}})) == last | {"next": last}


# Unions

PAID, CANCELLED = record("shop.Paid", order="long"), record("shop.Cancelled", order="long")


@given(nestings, st.sampled_from(["shop.Paid", "shop.Cancelled", "Refunded", "bank.Paid"]), st.booleans())
def test_records_with_the_same_fields_keep_their_branch(path, name, other_version):
    union = ["null", PAID, CANCELLED, PAID | {"name": "Refunded"}, PAID | {"name": "bank.Paid"}]
    kind, sent, value = nest(path, union, (name, {"order": 1}), {"order": 1, "-type": name})
    schema = record(what=kind)
    writer = AvroCodec(record(what=kind, more=("int", 0)) if other_version else schema)
    codec = AvroCodec(schema, versions=[record(what=kind, more=("int", 0))])
    read = codec.decode(writer.encode({"what": sent}))
    assert read == {"what": value}
    assert codec.encode(read) == codec.encode(json.loads(json.dumps(read))) == codec.encode({"what": sent})


def test_a_record_is_named_only_where_another_could_pass_for_it():
    other = record("Other", order="string")
    codec = AvroCodec(record(a=[PAID, CANCELLED, other], b="shop.Paid", c=["null", "shop.Paid", "Other"], d="long"))
    plain = {"order": 1}
    value = {"a": plain | {"-type": "shop.Paid"}, "b": plain, "c": plain, "d": 1}
    assert codec.decode(codec.encode(value)) == value
    assert codec.decode(codec.encode(value | {"a": {"order": "x"}}))["a"] == {"order": "x"}
    assert codec.encode(value | {"b": value["a"]}) == codec.encode(value)
    assert AvroCodec(PAID).encode(value["a"]) == AvroCodec(PAID).encode(plain)


def test_an_event_from_before_the_union_is_named_too():
    new = AvroCodec({"type": "array", "items": [CANCELLED, PAID]}, versions=[array(PAID)])
    assert new.decode(AvroCodec(array(PAID)).encode([{"order": 1}])) == [{"order": 1, "-type": "shop.Paid"}]


def test_a_schema_file_may_be_a_union(tmp_path):
    (tmp_path / "events.avsc").write_text(json.dumps([CANCELLED, PAID]))
    codec = AvroCodec(tmp_path / "events.avsc", versions=[PAID])
    paid = {"order": 1, "-type": "shop.Paid"}
    assert codec.decode(AvroCodec(PAID).encode({"order": 1})) == codec.decode(codec.encode(paid)) == paid
    assert AvroCodec(PAID, versions=[tmp_path / "events.avsc"]).decode(codec.encode(paid)) == {"order": 1}


BRANCHES = [
    ("null", None),
    ("long", 2**40),
    ("double", 0.1),
    ("string", "text"),
    ("bytes", b"\xff"),
    (array("int"), [1]),
    (record("Small", a="int"), {"a": 1}),
    (record("Wide", a="int", b=("int", 0)), {"a": 1, "b": 2}),
    (record("Nullable", a="int", c=["null", "int"]), {"a": 1, "c": None}),
]


@settings(max_examples=60)
@given(st.permutations(BRANCHES), nestings)
def test_other_unions_keep_their_plain_values_and_their_branches(branches, path):
    for _, plain in branches:
        kind, value = nest(path, [kind for kind, _ in branches], plain)
        codec = AvroCodec(record(f=kind, twins=([PAID, CANCELLED, "null"], None)))
        assert same(codec.decode(codec.encode({"f": value})), {"f": value, "twins": None})


def test_a_named_record_is_printed_as_an_object(capsys):
    codec = AvroCodec(record(what=[PAID, CANCELLED]))
    print_json(codec.decode(codec.encode({"what": ("shop.Cancelled", {"order": 1})})))
    assert json.loads(capsys.readouterr().out) == {"what": {"order": 1, "-type": "shop.Cancelled"}}


def test_a_users_container_file_keeps_its_branches(tmp_path):
    rows = [{"k": "a", "what": (name, {"order": 1})} for name in ("shop.Cancelled", "shop.Paid")]
    fastavro.writer(content := BytesIO(), record(k="string", what=[PAID, CANCELLED]), rows)
    (tmp_path / "f.avro").write_bytes(content.getvalue())
    file = EventFile(tmp_path / "f.avro", "k")
    read = [order_codec().decode(file.codec().encode(event.value)) for event in file.events()]
    assert [each["what"]["-type"] for each in read] == ["shop.Cancelled", "shop.Paid"]


# Ranges

EAST = timezone(timedelta(hours=1))


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("float", 1e300),
        ("float", -3.5e38),
        ("float", 10**40),
        (MILLIS, 2**62),
        (MILLIS, 1_767_225_600_000_000),
        (MICROS, -(2**62)),
        (LOCAL, 2**62),
        (MILLIS, datetime.min.replace(tzinfo=EAST)),
        (DATE, 2**31 - 1),
        (DATE, -800_000),
        (TIME, 86_400_000),
        (TIME, -1),
        (logical("long", "time-micros"), 86_400_000_000),
        (MONEY, b"\x7f" * 8),
        (logical("fixed", "duration", name="?", size=12), b"\xff" * 12),
    ],
    ids=str,
)
@few
@given(path=nestings)
def test_a_value_out_of_range_is_refused_by_field(kind, value, path):
    kind, value = nest(path, kind, value)
    with pytest.raises(InputError, match=r"field\S* is out of its type's range"):
        AvroCodec(record(other="long", field=kind)).encode({"other": 1, "field": value})


@given(st.floats(allow_nan=False), st.sampled_from(["float", ["null", "float"], ["float", "string"]]))
def test_a_float_is_stored_nearly_or_refused(number, kind):
    codec = AvroCodec(record(f=kind))
    if math.isfinite(number) and abs(number) >= 2**128 - 2**103:
        with pytest.raises(InputError):
            codec.encode({"f": number})
    else:
        assert codec.decode(codec.encode({"f": number}))["f"] == pytest.approx(number, rel=1e-7, abs=1e-44)


@given(st.sampled_from([MILLIS, MICROS, LOCAL, DATE, TIME]), st.integers(0, 63), st.integers(-1, 1))
def test_an_integer_that_is_accepted_as_a_time_can_be_read(kind, bits, sign):
    codec = AvroCodec(record(f=kind))
    try:
        body = codec.encode({"f": sign * 2**bits})
    except InputError:
        assert sign
    else:
        assert codec.encode(codec.decode(body)) == body


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (["float", "double"], 1e300),
        ([record("A", x="float"), record("B", y="double")], {"y": 1e300}),
        ([LOCAL, "null"], datetime(2026, 1, 1)),
        (MILLIS, datetime.min.replace(tzinfo=UTC)),
    ],
    ids=str,
)
def test_a_value_is_judged_by_the_branch_that_takes_it(kind, value):
    codec = AvroCodec(record(f=kind))
    assert codec.decode(codec.encode({"f": value})) == {"f": value}
