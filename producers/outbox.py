"""A producer that writes to SQLite first, so that it accepts events while the broker is away."""

import json
import logging
import os
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from brokerlab.errors import BrokerError, BrokerlabError, InputError
from brokerlab.producers.contract import Done, Sender, send_in_key_order
from brokerlab.producers.packing import Packer, UserHeaders
from brokerlab.transport.record import Headers, Record

TABLE = "brokerlab_outbox_v1"
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS {TABLE} (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    destination TEXT NOT NULL, id TEXT NOT NULL, key BLOB, body BLOB NOT NULL, headers TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS {TABLE}_destination ON {TABLE} (destination, position);
"""
_PAGE_ROWS, _PAGE_BYTES = 500, 16 * 2**20

log = logging.getLogger("brokerlab")


class Outbox:
    """Stores events, and relays them in key order from a thread. Of several processes, one relays.

    A row is deleted only after its confirm, so a crash can repeat events and cannot lose them.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        destination: str,
        packer: Packer,
        connect: Callable[[], Sender],
        timeout: float,
        on_receipt: Done | None = None,
    ) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise InputError("the outbox must be a file")
        self._path, self._destination = Path(path).resolve(), destination
        self._packer, self._connect, self._timeout, self._on_receipt = packer, connect, timeout, on_receipt
        try:
            self._database = self._open_database()
            self._database.executescript(_SCHEMA)
        except sqlite3.Error as error:
            raise InputError(f"cannot use {path} as an outbox: {error}") from None
        self._lock = threading.Lock()
        self._stored, self._closed = threading.Event(), threading.Event()
        self._sender: Sender | None = None
        self._trouble = ""
        self._relay = threading.Thread(target=self._keep_relaying, name="brokerlab-outbox", daemon=True)
        self._relay.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(
        self,
        value: Any,
        *,
        key: str | None = None,
        id: str | None = None,
        headers: UserHeaders | None = None,
        priority: int | None = None,
        transaction: sqlite3.Connection | None = None,
    ) -> str:
        """Store an event on disk and return its id.

        With `transaction`, a connection to the same file, the event exists only if the caller commits.
        """
        if self._closed.is_set():
            raise InputError("the outbox is closed")
        record = self._packer.pack(value, key, id, headers, priority)
        insert = f"INSERT INTO {TABLE} (destination, id, key, body, headers) VALUES (?, ?, ?, ?, ?)"
        row = (self._destination, record.id, record.key, record.body, _dump(record.headers))
        if transaction is None:
            with self._lock:
                self._database.execute(insert, row)
        else:
            cursor = transaction.cursor()
            cursor.row_factory = None
            if Path(cursor.execute("PRAGMA database_list").fetchall()[0][2]).resolve() != self._path:
                raise InputError(f"the transaction is not on the outbox's file, {self._path}")
            cursor.execute(insert, row)
        self._stored.set()
        return str(record.id)

    def pending(self) -> int:
        """How many stored events the broker has not confirmed."""
        with self._lock:
            query = f"SELECT count(*) FROM {TABLE} WHERE destination = ?"
            return int(self._database.execute(query, [self._destination]).fetchone()[0])

    def flush(self) -> None:
        """Return once the outbox is empty. Raise BrokerError if it stops shrinking; its events stay."""
        if left := self._drain(patient=True):
            cause = self._trouble or "no confirm in time"
            raise BrokerError(f"{left} events are still in the outbox, and are kept: {cause}")

    def close(self) -> None:
        """Relay what the broker takes now. The rest stays on disk for the next outbox on this file."""
        if self._closed.is_set():
            return
        try:
            if left := self._drain(patient=False):
                log.warning("%d events stay in the outbox %s", left, self._path)
        finally:
            self._closed.set()
            self._stored.set()
            self._relay.join(2)
            self._database.close()

    def _drain(self, *, patient: bool) -> int:
        fewest, since = self.pending(), time.monotonic()
        while (left := self.pending()) and (patient or not self._trouble):
            if left < fewest:
                fewest, since = left, time.monotonic()
            elif time.monotonic() - since > self._timeout:
                break
            time.sleep(0.05)
        return left

    def _open_database(self) -> sqlite3.Connection:
        return sqlite3.connect(self._path, timeout=30, isolation_level=None, check_same_thread=False)

    def _keep_relaying(self) -> None:
        turn = FileLock(f"{self._path}.{self._destination.replace(':', '.')}.lock", blocking=False)
        with closing(self._open_database()) as database:
            while not self._closed.is_set():
                self._stored.clear()
                try:
                    with turn:
                        self._relay_all(database)
                    self._trouble = ""
                except Timeout:  # another process is relaying
                    self._closed.wait(0.1)
                except (BrokerlabError, sqlite3.Error, OSError) as error:
                    if self._trouble != str(error):
                        log.warning("the outbox keeps its events and tries again: %s", error)
                    self._trouble = str(error)
                    self._closed.wait(0.5)
                self._stored.wait(0.1)  # a caller's transaction commits without telling us
        if self._sender:
            self._sender.close()

    def _relay_all(self, database: sqlite3.Connection) -> None:
        """One pass over the table. A key with a refused event is held back, and the other keys go on."""
        held: set[bytes | None] = set()
        after, refusal = 0, ""
        while not self._closed.is_set() and (page := self._page(database, after)):
            after = page[-1][0]
            page = [row for row in page if row[1].key is None or row[1].key not in held]
            self._sender = self._sender or self._connect()
            receipts = send_in_key_order(self._sender, [record for _, record in page])
            confirmed = [index for index, receipt in receipts.items() if receipt.outcome == "confirmed"]
            with database:
                database.execute("BEGIN IMMEDIATE")
                database.executemany(f"DELETE FROM {TABLE} WHERE position = ?", [page[i][:1] for i in confirmed])
            for index, receipt in receipts.items():
                if receipt.outcome != "confirmed":
                    held.add(page[index][1].key)
                    refusal = receipt.reason
                elif self._on_receipt:
                    try:
                        self._on_receipt(receipt)
                    except Exception:
                        log.exception("on_receipt raised")
            if any(each.outcome != "confirmed" and not each.permanent for each in receipts.values()):
                break
        if refusal:
            raise BrokerError(refusal)

    def _page(self, database: sqlite3.Connection, after: int) -> list[tuple[int, Record]]:
        query = (
            f"SELECT position, id, key, body, headers FROM {TABLE} "
            "WHERE destination = ? AND position > ? ORDER BY position LIMIT ?"
        )
        page, size = [], 0
        with closing(database.execute(query, [self._destination, after, _PAGE_ROWS])) as rows:
            for position, identity, key, body, headers in rows:
                page.append((position, Record(identity, key, body, _load(headers))))
                if (size := size + len(body)) > _PAGE_BYTES:
                    break
        return page


def _dump(headers: Headers) -> str:
    return json.dumps([[n, {"hex": v.hex()} if isinstance(v, bytes) else v] for n, v in headers])


def _load(stored: str) -> Headers:
    return [(n, bytes.fromhex(v["hex"]) if isinstance(v, dict) else v) for n, v in json.loads(stored)]
