"""Groups as a table, with a row for each shard."""

from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from brokerlab.operations.watching import GroupState, State


def render(title: str, groups: Sequence[GroupState]) -> Table:
    table = Table(title=Text(title), title_justify="left", box=None, header_style="dim")
    for name in ("group", "shard", "backlog", "oldest", "events/s", "consumers", "dead letters"):
        table.add_column(name, justify="left" if name == "group" else "right")
    for group in groups:
        table.add_row(Text(group.group), "all", *_cells(group), style="bold")
        for shard in group.shards if len(group.shards) > 1 else ():
            table.add_row("", str(shard.shard), *_cells(shard))
    holds = [
        f"{each.group} has held for an outage for {each.holding_seconds:,.0f} s: every handler call fails."
        for each in groups
        if each.holding_seconds is not None
    ]
    table.caption, table.caption_justify = Text("\n".join(holds), style="bold yellow") if holds else None, "left"
    return table


def _cells(state: State) -> list[str]:
    age, stalled = state.oldest_age_seconds, state.stalled_seconds
    oldest = f"{age:,.1f} s" if age is not None else f"over {stalled:,.0f} s" if stalled and stalled >= 1 else "unknown"
    counts = (state.backlog, state.rate, state.consumers, state.dead_letters)
    backlog, *rest = ("unknown" if each is None else f"{each:,.0f}" for each in counts)
    return [backlog, oldest, *rest]
