"""Decides whether a call that has failed is made again, and prepares for that."""

from typing import TYPE_CHECKING

from embedserve.core.catalog import Catalog
from embedserve.core.deadline import Backoff, Deadline
from embedserve.core.errors import (
    DeadlineExceeded,
    Error,
    InvalidArgument,
    NotFound,
    Overloaded,
    Unavailable,
)

if TYPE_CHECKING:
    from embedserve.client.session import Session

_RECHECK_TIMEOUT_S = 2.0


class Retries:
    """For one call, from its first failure on.

    A call that goes by the client's cached tables gives the `catalog` that it began with.
    """

    def __init__(
        self, session: "Session", deadline: Deadline, catalog: Catalog | None = None
    ) -> None:
        self._session, self._deadline, self._catalog = session, deadline, catalog
        self._uses_cache = catalog is not None
        self._backoff = Backoff()
        self._last: Error | None = None

    async def after(self, error: Error) -> None:
        """Return when another attempt is due, or raise the error that the call ends with."""
        if isinstance(error, NotFound | InvalidArgument) and self._catalog:
            try:
                if await self._tables_have_changed(self._catalog) and not error.maybe_applied:
                    return None
            except (Unavailable, DeadlineExceeded) as failure:
                if type(error) is NotFound and not error.maybe_applied:  # the table may exist
                    error = Unavailable(f"cannot ask the server for its tables: {failure}")
        while True:
            await self._pause(error)
            if not self._uses_cache or isinstance(error, Overloaded):
                return None
            try:
                return await self._session.refresh(self._deadline)
            except Error as again:
                error = again

    async def _pause(self, error: Error) -> None:
        if isinstance(error, DeadlineExceeded) and isinstance(self._last, Unavailable | Overloaded):
            raise self._last from None  # it says more than a timeout does
        pause_s = self._backoff.next_pause_s(self._deadline.left_s, error.retry_after_s)
        session = self._session
        if pause_s is None or not (isinstance(error, session.retried) and session.waits_for_server):
            raise error
        self._last = error
        await session.runtime.sleep(pause_s)

    async def _tables_have_changed(self, known: Catalog) -> bool:
        """Fetch the catalog, with retries. The call may have failed only because it was stale."""
        await self._session.fetch_catalog(Deadline(min(self._deadline.left_s, _RECHECK_TIMEOUT_S)))
        self._catalog = None
        return self._session.catalog.by_id != known.by_id
