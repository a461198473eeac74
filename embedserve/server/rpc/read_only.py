"""What a follower's ports refuse: every change, and a read that its copy is too old for."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Protocol

from embedserve.core.errors import FailedPrecondition, TooStale, Unavailable
from embedserve.server.rpc.method import Answer, Method
from embedserve.server.rpc.tokens import Role, role_for

# They say what the server is, also while it has nothing to serve.
_ALWAYS_ANSWERED = ("GetStatus", "GetShardMap", "GetActivity")


class Freshness(Protocol):
    @property
    def has_copy(self) -> bool: ...

    @property
    def lag_s(self) -> float | None:
        """None if it is not known."""


def read_only(methods: Iterable[Method], primary: str, copy: Freshness) -> list[Method]:
    def refuse(*_: object) -> Answer:
        raise FailedPrecondition(
            f"this server is a follower; send changes to its primary, {primary}"
        )

    def guarded(method: Method) -> Method:
        def handle(request: Any, payload: memoryview, deadline: float | None) -> Answer:
            if not copy.has_copy:
                raise Unavailable(f"this follower has yet to catch up with {primary}")
            if most_s := getattr(request, "max_staleness_s", 0):
                _check_lag(copy.lag_s, most_s)
            return method.handle(request, payload, deadline)

        if method.name in _ALWAYS_ANSWERED:
            return method
        return replace(method, handle=handle if role_for(method.name) is Role.read else refuse)

    return list(map(guarded, methods))


def _check_lag(lag_s: float | None, most_s: float) -> None:
    if lag_s is None or not lag_s <= most_s:
        lag = "an unknown time" if lag_s is None else f"{lag_s:.3g} s"
        raise TooStale(f"this follower is {lag} behind, and max_staleness_s is {most_s:g}")
