"""The handlers of the compose stack and of `brokerlab tasks`."""

import sqlite3
import time
from functools import cache
from typing import Any

from brokerlab.consumers.contract import DoNotRetry, Message
from brokerlab.consumers.inbox import Inbox
from brokerlab.operations.progress import report_progress

_PROGRESS_SECONDS = 0.5


def ship(message: Message) -> None:
    if message.value["kind"] == "paid":
        print(f"shipping {message.value['order_id']!r} to {message.key!r}", flush=True)


def bill(message: Message) -> None:
    """Charges once for each payment, in billing.db in the current folder."""
    _inbox().once(_charge)(message)


def task(message: Message) -> dict[str, float]:
    """Takes as many seconds as the event says."""
    seconds = message.value.get("seconds")
    if not isinstance(seconds, int | float):
        raise DoNotRetry("a task must give its seconds")
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > _PROGRESS_SECONDS:
        time.sleep(_PROGRESS_SECONDS)
        report_progress(1 - (left - _PROGRESS_SECONDS) / seconds)
    time.sleep(max(0, left))
    return {"slept": seconds}


@cache
def _inbox() -> Inbox:
    def connect() -> sqlite3.Connection:
        database = sqlite3.connect("billing.db", timeout=30)
        database.execute("CREATE TABLE IF NOT EXISTS charges (order_id TEXT, cents INTEGER)")
        return database

    return Inbox(connect)


def _charge(message: Message, cursor: Any) -> None:
    if message.value["kind"] == "paid":
        cursor.execute("INSERT INTO charges VALUES (?, ?)", (message.value["order_id"], message.value["amount_cents"]))
