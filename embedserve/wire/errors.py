"""Errors on streams, and as the status of unary calls."""

from typing import Any

import grpc
from google.protobuf.any_pb2 import Any as Detail
from google.rpc import error_details_pb2, status_pb2

from embedserve.core import errors
from embedserve.core.errors import Error
from embedserve.v1 import common_pb2

_DETAILS_KEY = "grpc-status-details-bin"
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
    )


def decode_error(message: common_pb2.Error) -> Error:
    status_name = _STATUS_NAMES.get(message.code, "UNKNOWN")
    kind = _BY_REASON.get(message.reason) or _BY_REASON.get(status_name, Error)
    error = kind(message.message)
    error.status_name, error.maybe_applied = status_name, message.maybe_applied
    return error


def as_status(error: Error) -> tuple[grpc.StatusCode, str, tuple[tuple[str, bytes]]]:
    """The code, details and trailing metadata to abort a call with."""
    encoded, detail = encode_error(error), Detail()
    metadata = {"maybe_applied": "true"} if error.maybe_applied else {}
    detail.Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain=_DOMAIN, metadata=metadata))
    status = status_pb2.Status(code=encoded.code, message=encoded.message, details=[detail])
    return error.status, encoded.message, ((_DETAILS_KEY, status.SerializeToString()),)


def from_rpc_error(failure: Any, target: str) -> Error:
    """The error behind a failed call of either gRPC flavour."""
    code, details = failure.code(), failure.details() or ""
    info = error_details_pb2.ErrorInfo()
    for key, value in failure.trailing_metadata() or ():
        if key == _DETAILS_KEY:
            for detail in status_pb2.Status.FromString(value).details:
                detail.Unpack(info)
    if info.domain == _DOMAIN:
        maybe_applied = "maybe_applied" in info.metadata
        return decode_error(
            common_pb2.Error(
                code=code.value[0], reason=info.reason, message=details, maybe_applied=maybe_applied
            )
        )
    if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return broken(target, details)
    message = f"embedserve at {target}: {details}"
    return decode_error(common_pb2.Error(code=code.value[0], message=message, maybe_applied=True))


def broken(target: str, details: str) -> Error:
    """A connection failed, so nothing is known of the requests that were on it."""
    error = errors.Unavailable(f"cannot reach embedserve at {target}: {details.split(': ')[-1]}")
    error.maybe_applied = True
    return error
