"""Kills the process groups that a command started, once that command is gone, however it ended.

It runs as a script, on the standard library alone. Its input is a pipe from the command, with a line
"+GROUP" or "-GROUP" for each change. The kernel closes that pipe when the command dies.
"""

import contextlib
import os
import signal
import sys


def main() -> None:
    groups: set[int] = set()
    for line in sys.stdin:
        (groups.add if line[0] == "+" else groups.discard)(int(line[1:]))
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    main()
