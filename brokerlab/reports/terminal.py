"""The result as a table with a column for each lane, and a sentence under each variant."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from brokerlab.reports.words import Trial, by_variant, figure, inert, listed, sentence
from brokerlab.transport.addresses import TITLES

_MARKS = {
    "as-expected": ("✓ as expected", "green"),
    "unexpected": ("✗ UNEXPECTED", "bold red"),
    "inconclusive": ("? inconclusive", "yellow"),
    "not-applicable": ("- does not apply", "dim"),
}
_LABEL_WIDTH = 27


def render(result: dict[str, Any]) -> RenderableType:
    return Group(*_parts(result))


def _text(words: object, style: str = "") -> Text:
    return Text(inert(words), style)


def _grid(lanes: Sequence[str]) -> Table:
    grid = Table.grid(expand=True, padding=(0, 1, 0, 0))
    grid.add_column(width=_LABEL_WIDTH if len(lanes) <= 4 else 20, overflow="fold")
    for _ in lanes:
        grid.add_column(ratio=1, overflow="fold")
    return grid


def _parts(result: dict[str, Any]) -> Iterator[RenderableType]:
    trials = result["trials"]
    lanes = list(dict.fromkeys(trial["lane"] for trial in trials))
    brokers = listed(f"{TITLES[name]} {version or '(version unknown)'}" for name, version in result["brokers"].items())
    yield _text(f"{brokers}, seed {result['seed']}, {_events(result['events'])}")
    last_scenario = None
    for (scenario, variant), row in by_variant(trials).items():
        yield Text()
        if scenario != last_scenario:
            last_scenario = scenario
            yield Rule(_text(f"{scenario}: {row[0]['question'] or ''}", "bold"), align="left", style="dim")
            heading = _grid(lanes)
            heading.add_row(
                "", *(_text(lane if len(lanes) <= 4 else lane.replace("-", "- "), "bold") for lane in lanes)
            )
            yield heading
        yield _variant(variant, row, lanes)
        told = [
            row[0]["setting"] or "",
            sentence(row),
            *dict.fromkeys(note for each in row for note in each["notes"]),
        ]
        yield Padding(_text(" ".join(told).strip(), "italic"), (0, 0, 0, 2), expand=False)
    yield Text()
    for lane, supplied in {trial["lane"]: trial["supplied"] for trial in trials if trial["supplied"]}.items():
        yield _text(f"On {lane}, brokerlab {supplied}.", "dim")
    verdicts = Counter(trial["verdict"] for trial in trials)
    yield _text(", ".join(f"{count} {verdict.replace('-', ' ')}" for verdict, count in verdicts.items()), "bold")


def _events(events: dict[str, Any]) -> str:
    if "file" not in events:
        return "generated orders"
    return (
        f"{events['count']:,} events from {events['file']} ({events['keys']:,} keys, {events['keyless']:,} with no key)"
    )


def _variant(name: str, row: list[Trial], lanes: Sequence[str]) -> Table:
    grid = _grid(lanes)
    by_lane = {trial["lane"]: trial for trial in row}
    ordered = [by_lane[lane] for lane in lanes]
    grid.add_row(_text(name, "bold"), *(Text(*_MARKS[trial["verdict"]]) for trial in ordered))
    cells = [_cells(trial) for trial in ordered]
    for label in dict.fromkeys(label for each in cells for label in each):
        if any(each.get(label, "0") != "0" for each in cells) or label.endswith("handled"):
            grid.add_row(Padding(_text(label), (0, 0, 0, 2)), *(_text(each.get(label, "")) for each in cells))
    return grid


def _cells(trial: Trial) -> dict[str, str]:
    if trial["verdict"] == "not-applicable":
        return {}
    cells = {f"sends {outcome}": f"{trial[outcome]:,}" for outcome in ("refused", "unknown")}
    for group, counts in trial["groups"].items():
        prefix = f"{group} " if len(trial["groups"]) > 1 else ""
        for name, count in counts.items():
            total = f" of {trial['confirmed']:,}" if name == "handled" else ""
            cells[prefix + name.replace("_", "-")] = f"{count:,}{total}"
    return cells | {name.replace("_", " "): figure(value) for name, value in trial["measures"].items()}
