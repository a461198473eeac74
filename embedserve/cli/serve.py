"""`embedserve serve`."""

import logging
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from embedserve.cluster.signals import exit_on_stop_signals


def serve(
    config: Annotated[
        Path | None, Option(metavar="FILE.toml", envvar="EMBEDSERVE_CONFIG", help="Read settings.")
    ] = None,
    listen: Annotated[
        str | None, Option(metavar="HOST:PORT", show_default="127.0.0.1:50051", help="The API.")
    ] = None,
    metrics_listen: Annotated[
        str | None, Option(metavar="HOST:PORT", show_default="127.0.0.1:9464", help="/metrics.")
    ] = None,
    shards: Annotated[
        int | None,
        Option(
            metavar="N",
            show_default="as stored, else one an NPU, else half the cores up to 8",
            help="Another number than the stored one repartitions the data.",
        ),
    ] = None,
    first_shard_port: Annotated[
        int | None,
        Option(metavar="PORT", show_default="any free ports", help="Shard i listens on PORT + i."),
    ] = None,
    device: Annotated[
        str | None, Option(metavar="auto|cpu|npu", show_default="auto", help="Where rows live.")
    ] = None,
    deterministic: Annotated[
        bool | None, Option("--deterministic/--fast", help="The mode of new tables.")
    ] = None,
    ray_address: Annotated[
        str | None,
        Option(metavar="ADDRESS", show_default="a private Ray", help="Join this Ray cluster."),
    ] = None,
    data_dir: Annotated[
        Path | None,
        Option(metavar="DIR", show_default="./embedserve-data", help="Log and snapshots."),
    ] = None,
    in_memory: Annotated[bool | None, Option("--in-memory", help="Store nothing.")] = None,
    fsync: Annotated[
        str | None,
        Option(
            metavar="interval|always",
            show_default="interval",
            help="Sync the log within a second, or before each acknowledgement.",
        ),
    ] = None,
) -> None:
    """Run the server. A flag beats EMBEDSERVE_* in the environment, which beats the file."""
    flags = dict(locals())
    exit_on_stop_signals()  # a stop is no failure, however early it comes
    from embedserve.server.config import load_config

    del flags["config"]
    settings = load_config(flags, config)
    from embedserve.cluster.serve import serve as run  # slow, so the settings are checked first

    _log_to_stderr()
    announce = partial(print, "ready on", file=sys.stdout, flush=True)
    with redirect_stdout(sys.stderr):  # Ray prints when a shard or a node dies
        run(settings, announce)


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("embedserve")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
