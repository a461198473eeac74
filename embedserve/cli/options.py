"""The options that commands share, each declared once."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from embedserve import Client, Tls
from embedserve.wire.addresses import DEFAULT_ADDRESS


def _positive(seconds: float | None) -> float | None:
    if seconds is not None and not 0 < seconds < 1e9:
        raise BadParameter(f"expected a number of seconds above 0; got {seconds:g}")
    return seconds


def seconds_option(*names: str, **details: Any) -> Any:
    return Option(*names, metavar="SECONDS", callback=_positive, **details)


AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
TableName = Annotated[str, Argument(metavar="TABLE", help="The table's name.")]
Mode = Annotated[
    bool | None,
    Option("--deterministic/--fast", help="The table's mode.", show_default="the server's"),
]
Dim = Annotated[int, Option(metavar="N", help="Elements in a row.")]
DType = Annotated[str, Option(metavar="TYPE", help="float32, float16, bfloat16 or int32.")]

_PANEL = "Connection"
_Address = Annotated[
    str,
    Option(
        metavar="HOST:PORT",
        envvar="EMBEDSERVE_ADDRESS",
        help="The server, or several with commas: followers first.",
        rich_help_panel=_PANEL,
    ),
]
_Timeout = Annotated[float, seconds_option(help="The limit on each call.", rich_help_panel=_PANEL)]
_Staleness = Annotated[
    float | None,
    seconds_option(help="Read from no follower that is further behind.", rich_help_panel=_PANEL),
]


def _secure(variable: str, metavar: str | None, text: str, *names: str) -> Any:
    envvar = f"EMBEDSERVE_{variable}"
    return Option(*names, metavar=metavar, envvar=envvar, help=text, rich_help_panel=_PANEL)


@dataclass(frozen=True, repr=False)
class Server:
    """How to reach the server. Each field is an option of every command that calls one."""

    address: _Address = DEFAULT_ADDRESS
    timeout: _Timeout = 30
    token: Annotated[str | None, _secure("TOKEN", "TOKEN", "Safer in the variable.")] = None
    tls: Annotated[bool, _secure("TLS", None, "Use TLS; the next four imply it.", "--tls")] = False
    ca: Annotated[str | None, _secure("CA", "FILE", "Trust this authority.")] = None
    cert: Annotated[str | None, _secure("CERT", "FILE", "This client's certificate.")] = None
    cert_key: Annotated[str | None, _secure("CERT_KEY", "FILE", "Its private key.")] = None
    server_name: Annotated[
        str | None, _secure("SERVER_NAME", "HOST", "The certificate's name.")
    ] = None
    max_staleness: _Staleness = None

    def connect(self, *, direct: bool = False) -> Client:
        """Looking for the shards pays only for a command that moves many rows."""
        tls = Tls(self.ca, self.cert, self.cert_key, self.server_name)
        return Client(
            self.address,
            timeout_s=self.timeout,
            token=self.token,
            tls=tls if tls != Tls() else self.tls,
            direct=direct,
            wait_for_server=False,
            max_staleness_s=self.max_staleness,
        )


@dataclass(frozen=True, repr=False)
class SlowServer(Server):
    """For calls that go through every row."""

    timeout: _Timeout = 3600


def calls_server(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of a command's first parameter, a `Server`, in its place."""
    first, *own = inspect.signature(command).parameters.values()
    shared = inspect.signature(first.annotation).parameters

    @wraps(command)
    def call(**given: Any) -> None:
        server = first.annotation(**{name: given.pop(name) for name in shared})
        command(server, **given)

    parameters = [*own, *shared.values()]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call
