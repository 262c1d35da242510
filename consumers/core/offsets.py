"""Tracks how far a group has got in one shard of a log."""

import base64
import zlib
from collections import deque
from collections.abc import Iterable
from itertools import accumulate, pairwise

_NOTE_PREFIX = "brokerlab/1:"
_NOTE_LIMIT = 4000  # Kafka's default limit on a commit's metadata is 4,096


class OffsetTracker:
    """The position passes only an unbroken run of settled offsets.

    A note, stored with the position, lists what is still owed beyond it. The next owner then skips
    the events that were finished out of turn.
    """

    def __init__(self, position: int | None = None, note: str | None = None) -> None:
        self._open: set[int] = set()
        self._cursor = position  # the next offset that the log will deliver
        self._owed: deque[int] = deque()  # from the note: not done, and not yet delivered again
        self._done_below = 0  # from the note: all else below this is done
        if position is not None and (marks := _read_note(note, position)):
            self._owed, self._done_below = deque(marks[:-1]), marks[-1]

    def __len__(self) -> int:
        """How many deliveries are unsettled."""
        return len(self._open)

    def deliver(self, offset: int) -> bool:
        """Take note of an offset from the log. False means that it is done already."""
        if self._cursor is not None and offset < self._cursor:  # the log was cut back: these are new events
            self._owed.clear()
            self._done_below = 0
        self._cursor = offset + 1
        if offset < self._done_below:
            self._forget_owed_below(offset)
            if not self._owed or self._owed[0] != offset:
                return False
            self._owed.popleft()
        elif self._owed:
            self._owed.clear()
        self._open.add(offset)
        return True

    def deliver_all(self, offsets: list[int]) -> bool:
        """The same for an unbroken run of new offsets. False means that they are not one, and nothing was noted."""
        first, end = offsets[0], offsets[0] + len(offsets)
        if self._owed or first < max(self._cursor or 0, self._done_below) or offsets != [*range(first, end)]:
            return False
        self._open.update(offsets)
        self._cursor = end
        return True

    def reach(self, offset: int) -> None:
        """The log has no more events below this offset."""
        if self._cursor is None or offset > self._cursor:
            self._cursor = offset
            self._forget_owed_below(offset)

    def settle(self, offsets: Iterable[int]) -> None:
        self._open.difference_update(offsets)

    def checkpoint(self) -> tuple[int, str] | None:
        """The position to commit, which is the next offset to read, and its note."""
        if self._cursor is None:
            return None
        marks = sorted([*self._open, *self._owed])
        end = max(self._cursor, self._done_below, marks[-1] + 1 if marks else 0)
        while marks and marks[-1] == end - 1:
            end = marks.pop()
        return (marks[0], _write_note([*marks, end])) if marks else (end, "")

    def _forget_owed_below(self, offset: int) -> None:
        while self._owed and self._owed[0] < offset:  # removed by retention or compaction
            self._owed.popleft()


def _write_note(marks: list[int]) -> str:
    steps = ",".join(str(later - earlier) for earlier, later in pairwise([0, *marks]))
    note = _NOTE_PREFIX + base64.b64encode(zlib.compress(steps.encode())).decode()
    return note if len(note) <= _NOTE_LIMIT else ""


def _read_note(note: str | None, position: int) -> list[int]:
    """Another program's note, or one for another position, says nothing: events repeat and none is lost."""
    if not note or not note.startswith(_NOTE_PREFIX):
        return []
    try:
        steps = zlib.decompress(base64.b64decode(note.removeprefix(_NOTE_PREFIX)))
        marks = list(accumulate(map(int, steps.split(b","))))
    except (ValueError, zlib.error):
        return []
    return marks if marks[0] == position else []
