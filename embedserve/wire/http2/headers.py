"""The header fields of gRPC's requests, responses and trailers."""

import base64
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias
from urllib.parse import quote, unquote

Fields: TypeAlias = list[tuple[str, str]]

RESOURCE_EXHAUSTED, UNIMPLEMENTED, INTERNAL, UNAVAILABLE = 8, 12, 13, 14
RESPONSE: Fields = [
    (":status", "200"),
    ("content-type", "application/grpc"),
    ("grpc-accept-encoding", "identity"),
]

_UNKNOWN = 2
# What gRPC makes of an answer that has only an HTTP status, as a proxy's may.
_BY_HTTP_STATUS = {"400": INTERNAL, "401": 16, "403": 7, "404": UNIMPLEMENTED}
_BY_HTTP_STATUS |= dict.fromkeys(("429", "502", "503", "504"), UNAVAILABLE)
_NEEDED = {":method", ":scheme", ":path"}
_OF_HTTP_1 = {"connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade"}
_NAME = re.compile(r":?[!-9;-@\[-~]+")  # visible ASCII, without colons or capitals
_BAD_VALUE = re.compile(r"[\0\r\n]|\A[ \t]|[ \t]\Z")
_SECONDS = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}


class Status(NamedTuple):
    """How a call ended. `details` is a serialized google.rpc.Status, or empty."""

    code: int = 0
    message: str = ""
    details: bytes = b""

    @classmethod
    def of(cls, trailers: Mapping[str, str]) -> "Status":
        try:
            details = base64.b64decode(trailers.get("grpc-status-details-bin", "") + "==")
            message = unquote(trailers.get("grpc-message", ""))
            return cls(int(trailers["grpc-status"]), message, details)
        except (KeyError, ValueError):
            http = trailers.get(":status", "none")
            return cls(_BY_HTTP_STATUS.get(http, _UNKNOWN), f"no gRPC status; HTTP status {http}")

    def trailers(self) -> Fields:
        fields = [("grpc-status", str(self.code))]
        if self.message:
            fields.append(("grpc-message", quote(self.message, " ,;:'()")))
        if self.details:
            encoded = base64.b64encode(self.details).decode().rstrip("=")
            fields.append(("grpc-status-details-bin", encoded))
        return fields


def request(scheme: str, authority: str, path: str, metadata: Iterable[tuple[str, str]]) -> Fields:
    target = [(":method", "POST"), (":scheme", scheme), (":path", path), (":authority", authority)]
    return [*target, ("content-type", "application/grpc"), ("te", "trailers"), *metadata]


def is_well_formed_request(fields: Fields) -> bool:
    """By sections 8.2 and 8.3 of RFC 9113."""
    names = [name for name, _ in fields]
    pseudo = [name for name in names if name.startswith(":")]
    return (
        names[: len(pseudo)] == pseudo
        and len(set(pseudo)) == len(pseudo)
        and set(pseudo) - {":authority"} == _NEEDED
        and all(_NAME.fullmatch(name) and name not in _OF_HTTP_1 for name in names)
        and all(value == "trailers" for name, value in fields if name == "te")
        and all(value for name, value in fields if name in _NEEDED)
        and not any(_BAD_VALUE.search(value) for _, value in fields)
    )


def refusal_of(headers: Mapping[str, str]) -> Fields | None:
    """The whole answer to a request that is not gRPC as it is spoken here, if it is not."""
    if headers[":method"] != "POST":
        return [(":status", "405")]
    if not headers.get("content-type", "").startswith("application/grpc"):
        return [(":status", "415")]
    if headers.get("grpc-encoding", "identity") != "identity":
        return RESPONSE + Status(UNIMPLEMENTED, "this port takes no compression").trailers()
    if "grpc-timeout" in headers and timeout_s(headers) is None:
        return RESPONSE + Status(INTERNAL, "grpc-timeout is malformed").trailers()
    return None


def timeout_s(headers: Mapping[str, str]) -> float | None:
    """The call's deadline, from now, if it has one."""
    text = headers.get("grpc-timeout", "")
    digits, unit = text[:-1], text[-1:]
    is_valid = digits.isdecimal() and len(digits) <= 8 and unit in _SECONDS
    return int(digits) * _SECONDS[unit] if is_valid else None
