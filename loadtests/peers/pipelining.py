"""Keeps several calls on their way, in the same manner for every peer."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def pipelined(calls: Iterable[Callable[[], T]], window: int) -> Iterator[T]:
    """Taking one of `calls` sends a request, and calling it waits for the answer."""
    underway: deque[Callable[[], T]] = deque()
    for call in calls:
        underway.append(call)
        if len(underway) == window:
            yield underway.popleft()()
    while underway:
        yield underway.popleft()()


def finish_all(calls: Iterable[Callable[[], object]], window: int) -> None:
    deque(pipelined(calls, window), maxlen=0)
