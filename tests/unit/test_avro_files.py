"""An .avsc file may name types from the files beside it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from brokerlab import AvroCodec, InputError


def record(name, /, **fields):
    listed = [{"name": field, "type": kind} for field, kind in fields.items()]
    return {"type": "record", "name": name, "namespace": "shop", "fields": listed}


def write(folder, **files):
    for name, schema in files.items():
        (folder / f"{name}.avsc").write_text(schema if isinstance(schema, str) else json.dumps(schema))
    return folder / f"{next(iter(files))}.avsc"


ADDRESS = record("Address", city="string")
CUSTOMER = record("Customer", home="Address")
ORDER = record("Order", buyer="Customer", stops={"type": "array", "items": ["null", "shop.Address"]})
WHOLE = ORDER | {"fields": [{"name": "buyer", "type": record("Customer", home=ADDRESS)}, ORDER["fields"][1]]}
VALUE = {"buyer": {"home": {"city": "a"}}, "stops": [{"city": "b"}]}


@pytest.mark.parametrize(
    "siblings",
    [
        {"shop.Customer": CUSTOMER, "shop.Address": ADDRESS},
        {"Customer": CUSTOMER, "Address": ADDRESS},
        {"01-people": CUSTOMER, "places": ADDRESS, "broken": "{", "odd": "7"},
        {"common": [ADDRESS, CUSTOMER]},
        {"customer": record("Customer", home=ADDRESS)},
        {"customer": record("Customer", home=ADDRESS), "copy": ADDRESS},
        {"customer": CUSTOMER, "address": ADDRESS, "address_v0": record("Address")},
        {"customer": "\ufeff" + json.dumps(CUSTOMER), "address": ADDRESS},
    ],
    ids=",".join,
)
def test_types_from_other_files_give_the_bytes_of_the_whole_schema(tmp_path, siblings):
    codec = AvroCodec(write(tmp_path, order=ORDER, **siblings))
    assert codec.encode(VALUE) == AvroCodec(WHOLE).encode(VALUE)
    assert codec.decode(codec.encode(VALUE)) == VALUE


@given(st.lists(st.lists(st.integers(0, 3), max_size=3), min_size=4, max_size=4))
def test_files_may_name_each_other_in_any_pattern(tmp_path_factory, uses):
    files = {
        f"T{n}": record(f"T{n}", **{f"f{at}": ["null", f"T{other}"] for at, other in enumerate(used)})
        for n, used in enumerate(uses)
    }

    def value(n, depth):
        return {f"f{at}": value(other, depth - 1) for at, other in enumerate(uses[n])} if depth else None

    codec = AvroCodec(write(tmp_path_factory.mktemp("schemas"), **files))
    assert codec.decode(codec.encode(value(0, 3))) == value(0, 3)


def test_a_type_that_no_file_defines_is_named(tmp_path):
    with pytest.raises(InputError, match=r"order.avsc names the type shop.Address, and no readable .avsc file"):
        AvroCodec(write(tmp_path, order=ORDER, customer=CUSTOMER))


def test_files_that_disagree_are_named(tmp_path):
    with pytest.raises(InputError, match=r"new.avsc and old.avsc differ: keep one as shop.Address.avsc"):
        AvroCodec(write(tmp_path, customer=CUSTOMER, new=ADDRESS, old=record("Address")))
