"""Makes one outcome of the answers that several shards give to one call."""

from collections.abc import Callable
from copy import copy
from typing import Any

from embedserve.core.errors import RETRYABLE, Error


class ReplyCollector:
    """Calls `done` with the worst error, or None, once all `count` answers have come.

    With `fail_fast` it also does so at each error, without waiting for the rest.
    """

    def __init__(self, count: int, done: Callable[[Error | None], None], fail_fast: bool) -> None:
        self.answers: dict[int, Any] = {}  # by shard
        self._count, self._done, self._fail_fast = count, done, fail_fast
        self._refusals: set[int] = set()  # the shards that are known to have applied nothing

    def add(self, shard: int, answer: Any) -> None:
        is_error = isinstance(self.answers.setdefault(shard, answer), Error)
        if is_error and not self.answers[shard].maybe_applied:
            self._refusals.add(shard)
        if len(self.answers) == self._count or (is_error and self._fail_fast):
            self._done(self._worst())

    def _worst(self) -> Error | None:
        """The most serious error. Its `maybe_applied` covers all shards."""
        errors = [answer for answer in self.answers.values() if isinstance(answer, Error)]
        if not errors:
            return None
        # A copy, since with `fail_fast` a caller may already hold what an earlier call gave.
        worst = copy(min(errors, key=lambda error: isinstance(error, RETRYABLE)))
        worst.maybe_applied = len(self._refusals) < self._count
        return worst
