"""`embedserve serve`."""

import os
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from embedserve.cli.logs import log_to_stderr
from embedserve.cluster.signals import exit_on_stop_signals


def _access(text: str) -> Any:
    return Option(metavar="FILE", help=text, rich_help_panel="Access")


def _following(metavar: str | None, text: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=text, rich_help_panel="Following")


def _limit(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="Limits")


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
    first_stream_port: Annotated[
        int | None,
        Option(
            metavar="PORT",
            show_default="any free ports",
            help="Shard i also serves rows, faster, on PORT + i.",
        ),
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
    spare: Annotated[
        bool | None,
        Option(
            "--spare/--no-spare",
            show_default="on CPUs, unless in memory",
            help="Keep a warm process on each node, for a shard that dies.",
        ),
    ] = None,
    frozen_after_s: Annotated[
        int | None,
        Option(
            metavar="SECONDS", show_default="60", help="Restart a shard that is silent so long."
        ),
    ] = None,
    log_format: Annotated[
        str | None, Option(metavar="text|json", show_default="text", help="One line an event.")
    ] = None,
    tls_cert: Annotated[Path | None, _access("The server's certificate chain.")] = None,
    tls_key: Annotated[Path | None, _access("Its private key.")] = None,
    tls_client_ca: Annotated[
        Path | None, _access("Clients need a certificate from this CA.")
    ] = None,
    tokens_file: Annotated[Path | None, _access("Clients need a token: ROLE:TOKEN a line.")] = None,
    insecure: Annotated[
        bool | None,
        Option("--insecure", help="Listen beyond loopback unguarded.", rich_help_panel="Access"),
    ] = None,
    follow: Annotated[
        str | None, _following("HOST:PORT", "Be a read-only copy of this server.")
    ] = None,
    follow_tables: Annotated[
        list[str] | None, _following("PATTERN", "Only these, such as 'ads.*'; repeatable.")
    ] = None,
    follow_token: Annotated[
        str | None, _following("TOKEN", "With the role read. Safer in EMBEDSERVE_FOLLOW_TOKEN.")
    ] = None,
    follow_tls: Annotated[
        bool | None, _following(None, "Use TLS to it; the next four imply this.", "--follow-tls")
    ] = None,
    follow_tls_ca: Annotated[Path | None, _following("FILE", "Trust this authority.")] = None,
    follow_tls_cert: Annotated[Path | None, _following("FILE", "A client certificate.")] = None,
    follow_tls_key: Annotated[Path | None, _following("FILE", "Its private key.")] = None,
    follow_server_name: Annotated[
        str | None, _following("HOST", "The name in the primary's certificate.")
    ] = None,
    max_message_bytes: Annotated[str | None, _limit("SIZE", "One request.")] = None,
    max_reply_bytes: Annotated[str | None, _limit("SIZE", "The rows of one lookup.")] = None,
    max_bytes_in_flight: Annotated[str | None, _limit("SIZE", "All requests and replies.")] = None,
    max_streams: Annotated[int | None, _limit("N", "Open streams and calls.")] = None,
    max_tables: Annotated[int | None, _limit("N", "Tables.")] = None,
    max_writers: Annotated[int | None, _limit("N", "Writers whose retries are known.")] = None,
    max_shard_memory_bytes: Annotated[str | None, _limit("SIZE", "One shard's tables.")] = None,
) -> None:
    """Run the server. A flag beats EMBEDSERVE_* in the environment, which beats the file."""
    flags = dict(locals())
    exit_on_stop_signals()  # a stop is no failure, however early it comes
    from embedserve.server.config import load_config

    del flags["config"]
    settings = load_config(flags, config)
    from embedserve.cluster.serve import serve as run  # slow, so the settings are checked first

    log_to_stderr(as_json=settings.log_format == "json")
    announce = partial(print, "ready on", file=sys.stdout, flush=True)
    # Ray prints pages when a shard or a node dies. The log has that in a line.
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        run(settings, announce)
