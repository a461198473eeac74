"""Turns a client's arguments into its session."""

from collections.abc import Callable, Sequence

from embedserve.client.connector import NetworkConnector
from embedserve.client.failover.replica import Replica
from embedserve.client.failover.session import FailoverRows, FailoverSession
from embedserve.client.rows import Rows
from embedserve.client.session import Session
from embedserve.core.errors import InvalidArgument
from embedserve.core.scalars import as_number
from embedserve.wire.addresses import Address
from embedserve.wire.credentials import Credentials, Tls
from embedserve.wire.runtime.interface import Runtime


def connect(
    new_runtime: Callable[[Credentials], Runtime],
    address: str | Sequence[str],
    *,
    timeout_s: float,
    token: str | None,
    tls: Tls | bool | None,
    direct: bool,
    wait_for_server: bool,
    max_staleness_s: float | None,
) -> Rows:
    """Nothing is sent until the first call."""
    gateways = _addresses(address)
    limit_s = 0.0 if max_staleness_s is None else _as_staleness(max_staleness_s)

    def connector(gateway: Address) -> NetworkConnector:
        runtime = new_runtime(Credentials(gateway.host, token, tls))
        return NetworkConnector(runtime, gateway, direct, limit_s)

    if len(gateways) == 1 and not limit_s:
        return Rows(Session(connector(gateways[0]), timeout_s, wait_for_server))
    replicas = [Replica(connector(gateway), timeout_s) for gateway in gateways]
    runtime = new_runtime(replicas[-1].connector.runtime.credentials)
    return FailoverRows(FailoverSession(runtime, replicas, direct, timeout_s, wait_for_server))


def _addresses(given: object) -> list[Address]:
    """A list, or one text with commas, as a flag or a variable has it."""
    if isinstance(given, set | frozenset):
        raise InvalidArgument("several addresses must be a list, in the order of preference")
    if isinstance(given, Address) or not isinstance(given, list | tuple):
        given = [text.strip() for text in str(given).split(",")]
    if not given:
        raise InvalidArgument("a client needs at least one address")
    if several := [text for text in given if "," in str(text)]:
        raise InvalidArgument(f"an address in a list must be one HOST:PORT; got {several[0]!r}")
    return list(dict.fromkeys(map(Address.parse, given)))


def _as_staleness(given: object) -> float:
    seconds = as_number(given, "max_staleness_s")
    if seconds <= 0:
        raise InvalidArgument(f"max_staleness_s must be above 0, or None; got {seconds:g}")
    return seconds
