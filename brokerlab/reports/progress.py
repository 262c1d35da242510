"""Where a run says how far it has got."""

import sys


def to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
