"""compare, scenarios and check."""

from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import Argument, Exit, Option

from brokerlab import comparison
from brokerlab.cli.common import Encoding, Events, HandlerSpec, Json, Kafka, Key, RabbitMQ, print_json, say
from brokerlab.errors import InputError
from brokerlab.reports.result import Result
from brokerlab.reports.terminal import render
from brokerlab.scenarios._catalogue import catalogue
from brokerlab.trials.runs import check_run


def compare(
    scenarios: Annotated[
        list[str] | None, Argument(metavar="[SCENARIO[:VARIANT]]...", help="A name, or the path of your own .py file.")
    ] = None,
    everything: Annotated[bool, Option("--all", help="Run every scenario on every lane.")] = False,
    lanes: Annotated[list[str] | None, Option("--lane", metavar="LANE", help="Repeat for several.")] = None,
    events: Events = None,
    key: Key = None,
    encoding: Encoding = "utf-8",
    handler: HandlerSpec = None,
    settings: Annotated[
        list[str] | None,
        Option(
            "--set", metavar="NAME=VALUE", help="Change count, workers, shards, seconds, customers, skew or duration."
        ),
    ] = None,
    seed: Annotated[int, Option(help="The same seed gives the same events.")] = 1,
    out: Annotated[Path | None, Option(metavar="DIR", help="The run's folder. Default: under brokerlab-runs.")] = None,
    kafka: Kafka = None,
    rabbitmq: RabbitMQ = None,
    as_json: Json = False,
) -> None:
    """Run scenarios on each lane, and show the lanes side by side."""
    if bare := [each for each in settings or () if "=" not in each]:
        raise InputError(f"give --set as NAME=VALUE, not {bare[0]!r}")
    result = comparison.compare(
        *scenarios or (),
        all=everything,
        lanes=lanes or (),
        events=events,
        key=key,
        encoding=encoding,
        handler=handler,
        settings={name.strip(): value for name, _, value in (each.partition("=") for each in settings or ())},
        seed=seed,
        out=out,
        kafka=kafka,
        rabbitmq=rabbitmq,
        progress=say,
    )
    _show(result, as_json)
    say(f"Saved in {result.folder}")
    raise Exit(result.exit_status)


def check(run_dir: Path, as_json: Json = False) -> None:
    """Judge a saved run again, from its histories. It needs no broker."""
    result = Result(check_run(run_dir), run_dir)
    _show(result, as_json)
    raise Exit(result.exit_status)


def scenarios(as_json: Json = False) -> None:
    """List the scenarios, with their questions and variants."""
    listing = [
        {
            "name": each.name,
            "question": each.question,
            "variants": [{"name": v.name, "setting": v.setting, "quick": v.quick} for v in each.variants.values()],
        }
        for each in catalogue().values()
    ]
    if as_json:
        return print_json(listing, 1)
    for scenario in catalogue().values():
        print(f"{scenario.name}: {scenario.question}")
        for variant in scenario.variants.values():
            print(f"  {'*' if variant.quick else ' '} {variant.name:<19}{variant.setting}")
    print("\n* runs in a plain `brokerlab compare`")


def _show(result: Result, as_json: bool) -> None:
    if as_json:
        print_json(result.data, 1)
    elif (console := Console()).is_terminal:
        console.print(render(result.data), width=min(console.width, 130))
    else:
        print(repr(result))
