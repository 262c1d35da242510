"""A run's result, as Python and notebooks get it."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console, RenderableType

from brokerlab.reports import speed, terminal


@dataclass(frozen=True, repr=False)
class _Saved:
    data: dict[str, Any]
    """What `--json` prints."""
    folder: Path = field(compare=False)

    def rendered(self) -> RenderableType:
        raise NotImplementedError

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=100, force_jupyter=False, color_system=None).print(self.rendered())
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


class Result(_Saved):
    """Of a comparison."""

    @property
    def trials(self) -> list[dict[str, Any]]:
        return list(self.data["trials"])

    @property
    def exit_status(self) -> int:
        verdicts = {trial["verdict"] for trial in self.trials}
        return 1 if "unexpected" in verdicts else 3 if "inconclusive" in verdicts else 0

    def rendered(self) -> RenderableType:
        return terminal.render(self.data)


class BenchResult(_Saved):
    """Of a benchmark."""

    @property
    def figures(self) -> list[dict[str, Any]]:
        return list(self.data["figures"])

    @property
    def exit_status(self) -> int:
        return int(not all(each["check"]["passed"] for each in self.figures))

    def rendered(self) -> RenderableType:
        return speed.render(self.data)
