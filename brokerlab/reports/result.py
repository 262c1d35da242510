"""A run's result, as Python and notebooks get it."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console

from brokerlab.reports.terminal import render


@dataclass(frozen=True, repr=False)
class Result:
    data: dict[str, Any]
    """What `--json` prints."""
    folder: Path = field(compare=False)

    @property
    def trials(self) -> list[dict[str, Any]]:
        return list(self.data["trials"])

    @property
    def exit_status(self) -> int:
        verdicts = {trial["verdict"] for trial in self.trials}
        return 1 if "unexpected" in verdicts else 3 if "inconclusive" in verdicts else 0

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=100, force_jupyter=False, color_system=None).print(render(self.data))
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
