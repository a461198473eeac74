"""Every failure that embedserve reports, on the server and in the client alike."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import grpc


class Error(Exception):
    """A failed call. `status` is its gRPC status; `reason` is finer, and stable."""

    status_name = "UNKNOWN"
    reason = "UNKNOWN"
    # Of a push: whether some shards may have applied it all the same.
    maybe_applied = False
    # The setting or fixed limit that was reached, if any, and when a retry may work, if ever.
    limit = ""
    retry_after_s: float | None = None

    @property
    def status(self) -> "grpc.StatusCode":
        import grpc

        return grpc.StatusCode[self.status_name]


class InvalidArgument(Error, ValueError):
    """The call is wrong in itself. No shard has changed."""

    status_name = reason = "INVALID_ARGUMENT"


class NotFound(Error, LookupError):
    """There is no such table, projection, group or snapshot."""

    status_name = reason = "NOT_FOUND"


class MissingKey(NotFound):
    """A read with `missing="error"` met a key that has no row."""

    reason = "MISSING_KEY"


class AlreadyExists(Error):
    """The name is taken."""

    status_name = reason = "ALREADY_EXISTS"


class FailedPrecondition(Error):
    """The call cannot work until something else changes; the message says what."""

    status_name = reason = "FAILED_PRECONDITION"


class StaleTable(FailedPrecondition):
    """The request names an old version of its table. Clients refresh and resend by themselves."""

    reason = "STALE_TABLE"


class OutcomeUnknown(FailedPrecondition):
    """The server can no longer tell whether an earlier try was applied. This one was not."""

    reason = "OUTCOME_UNKNOWN"


class OutOfOrder(Error):
    """A push arrived before its turn. Clients resend by themselves."""

    status_name = "ABORTED"
    reason = "OUT_OF_ORDER"

    def __init__(self, message: str, *, limit: str = "") -> None:
        super().__init__(message)
        self.limit = limit


class ResourceExhausted(Error):
    """A limit was reached, or memory or disk is full. What is stored is intact."""

    status_name = reason = "RESOURCE_EXHAUSTED"

    def __init__(
        self, message: str, *, limit: str = "", retry_after_s: float | None = None
    ) -> None:
        super().__init__(message)
        self.limit, self.retry_after_s = limit, retry_after_s


class Overloaded(ResourceExhausted):
    """The server has too much under way. Clients wait and resend, within their deadline."""

    reason = "OVERLOADED"


class Unauthenticated(Error):
    """The server needs a token, and was given none that it knows."""

    status_name = reason = "UNAUTHENTICATED"


class PermissionDenied(Error):
    """The token's role is too weak for the call."""

    status_name = reason = "PERMISSION_DENIED"


class Unavailable(Error):
    """The server, or a shard, cannot be reached or is not ready."""

    status_name = reason = "UNAVAILABLE"


class TooStale(Unavailable):
    """A follower is further behind its primary than the read's `max_staleness_s`."""

    reason = "TOO_STALE"


class DeadlineExceeded(Error, TimeoutError):
    """No answer came in time."""

    status_name = reason = "DEADLINE_EXCEEDED"


class DataLoss(Error):
    """Rows are gone or damaged: an in-memory shard restarted, or a file fails its checks."""

    status_name = reason = "DATA_LOSS"


class Internal(Error):
    """A fault of the server's own. Its log has the details."""

    status_name = reason = "INTERNAL"


# The same call may work if it is simply made again.
RETRYABLE = (Unavailable, StaleTable, OutOfOrder, Overloaded)


class Incomplete(Error):
    """A push failed after it was sent: it may be applied on all shards, some, or none.

    `retry()` finishes it, applying nothing twice; with `AsyncClient`, await it. `status` is that of
    `cause`.
    """

    reason = "INCOMPLETE"
    maybe_applied = True

    def __init__(self, cause: Error, retry: Callable[[], Any]) -> None:
        super().__init__(f"the push may be applied in part; retry() finishes it: {cause}")
        self.status_name = cause.status_name
        self.cause, self.limit, self.retry_after_s = cause, cause.limit, cause.retry_after_s
        self.retry = retry

    def __reduce__(self) -> tuple[type[Error], tuple[object, ...]]:
        # `retry` is tied to this process's connections, so another process gets the cause alone.
        return type(self.cause), self.args
