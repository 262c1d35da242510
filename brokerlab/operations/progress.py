"""Lets a handler say how far its job has got, without knowing whether anyone keeps track."""

from collections.abc import Callable
from contextvars import ContextVar

listener: ContextVar[Callable[[float], None] | None] = ContextVar("listener", default=None)


def report_progress(fraction: float) -> None:
    """From 0 to 1. Call it on the handler's own thread."""
    if tell := listener.get():
        tell(min(1.0, max(0.0, float(fraction))))
