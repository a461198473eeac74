"""`embedserve demo`."""

from typing import Annotated

from embedserve import Client, Internal
from embedserve.cli.options import seconds_option
from embedserve.cli.output import console

_SHARDS = 2


def demo(
    duration: Annotated[float, seconds_option(help="How long each load runs.")] = 2,
) -> None:
    """Start a two-shard server, check it against torch, load it, and stop it."""
    from embedserve.cluster.local import LocalServer
    from embedserve.server.config import without_settings

    out = console()
    out.print(f"Starting a server with {_SHARDS} shards, in memory", style="bold")
    out.print("  The first run on a machine compiles the kernels, which can take minutes.")
    with out.status("starting"):
        flags = ("--shards", str(_SHARDS), "--in-memory")
        server = LocalServer(*flags, environment=without_settings())
    with server:
        with out.status("loading torch"):
            from embedserve.cli.tour import Tour

        with Client(server.address) as direct, Client(server.address, direct=False) as gateway:
            Tour(direct, gateway, server.address).give(duration)
        with out.status("stopping"):
            exit_status = server.stop()
    if exit_status:
        raise Internal(f"the server stopped with status {exit_status}: {server.log}")
    out.print("\nEvery check passed, and the server has stopped.", style="bold green")
    out.print("Next: `embedserve serve`, then `embedserve status` or `embedserve loadtest`.")
