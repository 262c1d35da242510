"""The outbox's file and its relay, with a stand-in for the broker."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support import until

from brokerlab import InputError, JsonCodec, Outbox, Receipt
from brokerlab.producers.outbox_store import OutboxStore
from brokerlab.producers.packing import Packer

VERSION_1 = """
CREATE TABLE brokerlab_outbox_v1 (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    destination TEXT NOT NULL, id TEXT NOT NULL, key BLOB, body BLOB NOT NULL, headers TEXT NOT NULL
)
"""


class Broker:
    def __init__(self):
        self.records, self.on_offer = [], lambda: None

    def offer(self, record, done):
        self.on_offer()
        self.records.append(record)
        done(Receipt(record.id, "confirmed"))
        return True

    def close(self):
        pass

    def outbox(self, path):
        return Outbox(path, "lane:topic", Packer(JsonCodec(), 10**6), lambda: self, 20)


def test_rows_of_version_1_go_first_and_whole(tmp_path):
    broker, insert = Broker(), "INSERT INTO brokerlab_outbox_v1 VALUES (NULL, ?, ?, ?, ?, ?)"
    with closing(sqlite3.connect(tmp_path / "shop.db")) as shop:
        shop.execute(VERSION_1)
        with broker.outbox(tmp_path / "shop.db") as outbox:
            with shop:
                outbox.delete("k", id="new", transaction=shop)
                shop.execute(insert, ["lane:topic", "old", b"k", b"1", '[["a", "text"], ["b", {"hex": "ff"}]]'])
                shop.execute(insert, ["lane:other", "not ours", None, b"2", "[]"])
            outbox.flush()
        assert shop.execute("SELECT id FROM brokerlab_outbox_v1").fetchall() == [("not ours",)]
    got = [(each.id, each.key, each.body, each.headers) for each in broker.records]
    assert got == [("old", b"k", b"1", [("a", "text"), ("b", b"\xff")]), ("new", b"k", None, [])]


def test_a_row_of_version_1_that_comes_while_the_relay_looks_still_goes_first(tmp_path, monkeypatch):
    broker, page = Broker(), OutboxStore.page
    with closing(sqlite3.connect(tmp_path / "shop.db", check_same_thread=False)) as shop:
        shop.execute(VERSION_1)
        coming = [("v1", "old"), ("v2", "new")]

        def page_and_then_commit(store, table, after):
            rows = page(store, table, after)
            with shop:
                while coming and table.endswith("v1"):
                    version, name = coming.pop(0)
                    insert = f"INSERT INTO brokerlab_outbox_{version} VALUES (NULL, 'lane:topic', ?, ?, ?, '[]')"
                    shop.execute(insert, [name, b"k", b"1"])
            return rows

        monkeypatch.setattr(OutboxStore, "page", page_and_then_commit)
        with broker.outbox(tmp_path / "shop.db"):
            until(lambda: len(broker.records) == 2)
    assert [each.id for each in broker.records] == ["old", "new"]


@pytest.mark.parametrize(
    "path",
    [
        "postgresql://shop:hunter2@db/shop",
        "postgres://shop:hunter2@db",
        "postgresql+psycopg://shop:hunter2@db/shop",
        Path("postgresql://shop:hunter2@db"),
        "host=db dbname=shop password=hunter2",
        "port=5432 password = hunter2",
    ],
    ids=str,
)
def test_a_connection_string_is_refused_without_a_file_or_its_password(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="path of a SQLite file") as raised:
        Broker().outbox(path)
    assert "hunter2" not in str(raised.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_full_disk_is_one_clear_error_and_the_outbox_works_afterwards(tmp_path, in_transaction):
    broker = Broker()
    with broker.outbox(tmp_path / "out.db") as outbox, closing(sqlite3.connect(tmp_path / "out.db")) as shop:
        transaction = shop if in_transaction else None
        (transaction or outbox._store._database).execute("PRAGMA max_page_count = 10").close()
        with pytest.raises(InputError, match=r"out\.db as an outbox: database or disk is full") as raised:
            outbox.send("x" * 100_000, transaction=transaction)
        assert isinstance(raised.value, sqlite3.OperationalError)
        assert raised.value.sqlite_errorname == "SQLITE_FULL"
        shop.rollback()
        outbox.send("small", id="fits")
    assert [each.id for each in broker.records] == ["fits"]


def test_a_confirmed_row_that_cannot_be_deleted_is_not_sent_again(tmp_path, caplog):
    broker = Broker()
    with broker.outbox(tmp_path / "out.db") as outbox, closing(sqlite3.connect(tmp_path / "out.db")) as shop:
        shop.execute("CREATE TRIGGER jam BEFORE DELETE ON brokerlab_outbox_v2 BEGIN SELECT raise(ABORT, 'jammed'); END")
        outbox.send(1, id="once")
        until(lambda: "jammed" in caplog.text)
        shop.execute("DROP TRIGGER jam")
        outbox.flush()
    assert [each.id for each in broker.records] == ["once"]


def test_the_relay_reports_an_unexpected_error_and_goes_on(tmp_path, caplog):
    broker = Broker()
    broker.on_offer = lambda: 1 / 0
    with broker.outbox(tmp_path / "out.db") as outbox:
        outbox.send(1, id="patient")
        until(lambda: "tries again: ZeroDivisionError" in caplog.text)
        broker.on_offer = lambda: None
        outbox.flush()
    assert [each.id for each in broker.records] == ["patient"]
