"""One lookup message to each of some endpoints, and the wait for their replies."""

import time
from collections.abc import Sequence
from functools import partial

from embedserve.core.deadline import as_timeout_ms
from embedserve.core.errors import DeadlineExceeded, Error
from embedserve.core.reads import Read, Result
from embedserve.routing.link import Outcome
from embedserve.routing.route import Route, Tally, next_request_id
from embedserve.v1.rows_pb2 import LookupResponse
from embedserve.wire.messages.lookups import decode_results, encode_lookup
from embedserve.wire.runtime.interface import Runtime


class Round:
    """Sends each endpoint its reads, if it has any. Each one's results must fit one reply."""

    def __init__(
        self,
        runtime: Runtime,
        route: Route,
        reads: Sequence[Sequence[Read]],
        deadline: float | None,
    ) -> None:
        self._reads, self._deadline = reads, deadline
        self._replies: dict[int, tuple[LookupResponse, memoryview]] = {}
        self._failure: Error | None = None
        self._ended = runtime.signal()
        tally = Tally(sum(map(bool, reads)), self._end, impatient=True)
        request_id, timeout_ms = next_request_id(), as_timeout_ms(deadline)
        for index, own in enumerate(reads):
            if own:
                request = encode_lookup(request_id, own, timeout_ms)
                answered = partial(self._note, tally, index)
                route[index].lookups.send(request_id, request, answered, deadline)

    async def results(self) -> list[list[Result]]:
        """By endpoint, as views of its reply. The first failure ends the wait."""
        deadline = self._deadline
        if not await self._ended.wait(deadline and max(0, deadline - time.monotonic())):
            table = next(own[0].table for own in self._reads if own)
            raise DeadlineExceeded(f"{table}: a lookup was not answered in time")
        if self._failure:
            self._failure.maybe_applied = False
            raise self._failure
        return [
            decode_results(own, *self._replies[index]) if own else []
            for index, own in enumerate(self._reads)
        ]

    def _note(self, tally: Tally, index: int, outcome: Outcome[LookupResponse]) -> None:
        if not isinstance(outcome, Error):
            self._replies[index] = outcome
        tally.add(outcome)

    def _end(self, failure: Error | None) -> None:
        self._failure = failure
        self._ended.set()
