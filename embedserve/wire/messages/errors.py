"""Errors on streams, and as the status of unary calls."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2

from embedserve.core import errors
from embedserve.core.errors import Error
from embedserve.v1 import common_pb2
from embedserve.wire.http2.headers import Status

DETAILS_KEY = "grpc-status-details-bin"
_DOMAIN = "embedserve"
# A status travels in trailers, twice, and these are limited to 8 KiB.
_MESSAGE_BYTES = 1_500

_BY_REASON = {
    kind.reason: kind
    for kind in vars(errors).values()
    if isinstance(kind, type) and issubclass(kind, Error) and kind is not errors.Incomplete
}
_STATUS_NAMES = {status.value[0]: status.name for status in grpc.StatusCode}


def encode_error(error: Error) -> common_pb2.Error:
    return common_pb2.Error(
        code=error.status.value[0],
        reason=error.reason,
        message=str(error).encode(errors="replace")[:_MESSAGE_BYTES].decode(errors="ignore"),
        maybe_applied=error.maybe_applied,
        limit=error.limit,
        retry_after_ms=round(1000 * (error.retry_after_s or 0)),
    )


def decode_error(message: common_pb2.Error) -> Error:
    status_name = _STATUS_NAMES.get(message.code, "UNKNOWN")
    kind = _BY_REASON.get(message.reason) or _BY_REASON.get(status_name, Error)
    error = kind(message.message)
    error.status_name, error.maybe_applied = status_name, message.maybe_applied
    error.limit, error.retry_after_s = message.limit, message.retry_after_ms / 1000 or None
    return error


def as_status(error: Error) -> Status:
    """What ends a call with this error."""
    encoded = encode_error(error)
    status = status_pb2.Status(code=encoded.code, message=encoded.message)
    info = error_details_pb2.ErrorInfo(reason=error.reason, domain=_DOMAIN)
    info.metadata.update({"maybe_applied": "true"} if error.maybe_applied else {})
    info.metadata.update({"limit": error.limit} if error.limit else {})
    status.details.add().Pack(info)
    if error.retry_after_s:
        delay = timedelta(seconds=error.retry_after_s)
        status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay=delay))
    return Status(encoded.code, encoded.message, status.SerializeToString())


def from_status(status: Status, target: str) -> Error:
    """The error behind a call that failed."""
    info, hint = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
    with suppress(DecodeError):  # the details are not ours, then
        for detail in status_pb2.Status.FromString(status.details).details:
            detail.Unpack(info) or detail.Unpack(hint)
    if info.domain == _DOMAIN:
        return decode_error(
            common_pb2.Error(
                code=status.code,
                reason=info.reason,
                message=status.message,
                maybe_applied="maybe_applied" in info.metadata,
                limit=info.metadata.get("limit"),
                retry_after_ms=hint.retry_delay.ToMilliseconds(),
            )
        )
    if _STATUS_NAMES.get(status.code) in ("UNAVAILABLE", "CANCELLED"):
        return broken(target, status.message)
    message = f"embedserve at {target}: {status.message}"
    return decode_error(common_pb2.Error(code=status.code, message=message, maybe_applied=True))


def from_rpc_error(failure: Any, target: str) -> Error:
    """The same for a call by grpcio, blocking or not."""
    trailers = dict(tuple(failure.trailing_metadata() or ()))
    status = Status(
        failure.code().value[0], failure.details() or "", trailers.get(DETAILS_KEY, b"")
    )
    return from_status(status, target)


def broken(target: str, details: str) -> Error:
    """A connection failed, so nothing is known of the requests that were on it."""
    error = errors.Unavailable(f"cannot reach embedserve at {target}: {details.split(': ')[-1]}")
    error.maybe_applied = True
    return error
