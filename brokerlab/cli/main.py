"""Puts the commands together, and turns errors into one line and an exit status."""

import logging
import os
import sys

import typer

from brokerlab.cli import brokers, dlt, events, lab, watch, work
from brokerlab.cli.common import say
from brokerlab.errors import BrokerlabError, InputError

app = typer.Typer(
    help="Send the same events through real Kafka and real RabbitMQ, break things, and compare.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(lab.compare)
app.command()(lab.bench)
app.command()(lab.scenarios)
app.command()(lab.check)
app.command()(lab.report)
app.command()(brokers.up)
app.command()(brokers.status)
app.command()(brokers.down)
app.command()(events.produce)
app.command()(events.consume)
app.command()(watch.watch)
app.command()(watch.export)
app.command()(work.workers)
app.command()(work.tasks)
app.command()(work.schedule)
app.add_typer(dlt.app, name="dlt")


class _Say(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def main() -> None:
    log = logging.getLogger("brokerlab")
    log.addHandler(_Say(logging.WARNING))
    log.propagate = False
    try:
        app(prog_name="brokerlab")
    except BrokerlabError as error:
        say(f"brokerlab: {error}")
        sys.exit(2 if isinstance(error, InputError) else 3)
    finally:
        try:
            sys.stdout.flush()
        except OSError:  # its reader has gone, as `head` does. Python would complain again on its way out
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
