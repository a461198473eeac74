"""`open`. Importing this loads neither torch nor Numba; calling it does."""

import os
from pathlib import Path
from typing import Literal

from embedserve.client.blocking import Client, client_of
from embedserve.client.forks import check_not_forked
from embedserve.client.session import Session, as_timeout
from embedserve.core.errors import InvalidArgument
from embedserve.core.installation import advising_to_install
from embedserve.core.limits import MAX_SHARDS
from embedserve.core.scalars import as_flag, as_integer


@advising_to_install("embedserve.open()")
def open(
    data_dir: str | os.PathLike[str] | None = None,
    *,
    shards: int | None = None,
    device: Literal["auto", "cpu", "npu"] = "auto",
    deterministic: bool = False,
    fsync: Literal["interval", "always"] = "interval",
    timeout_s: float = 30,
) -> Client:
    """A `Client` of tables that live in this process: no Ray, no port, no other process.

    Without `data_dir` they are in memory only. With it they are stored as `embedserve serve
    --data-dir` stores them, and either can open the other's folder once that has closed it. A
    folder keeps its number of `shards` unless given another; a new one has one. The other settings
    are those of `serve`.
    """
    check_not_forked()
    if data_dir is not None and not (
        isinstance(data_dir, str | os.PathLike) and os.fspath(data_dir)
    ):
        raise InvalidArgument(f"data_dir must be a path, or None; got {data_dir!r}")
    for name, value, choices in (
        ("device", device, ("auto", "cpu", "npu")),
        ("fsync", fsync, ("interval", "always")),
    ):
        if value not in choices:
            raise InvalidArgument(f"{name} must be one of {', '.join(choices)}; got {value!r}")
    shards = None if shards is None else as_integer(shards, "shards", 1, MAX_SHARDS)
    deterministic, timeout_s = as_flag(deterministic, "deterministic"), as_timeout(timeout_s)

    from embedserve.cluster.devices import choose_here
    from embedserve.embedded.connector import LocalConnector

    root = None if data_dir is None else Path(data_dir).expanduser()
    connector = LocalConnector(root, shards, choose_here(device), deterministic, fsync)
    return client_of(Session(connector, timeout_s, wait_for_server=True))
