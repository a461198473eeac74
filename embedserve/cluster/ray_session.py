"""Joins a Ray cluster, or starts a private one that talks to nothing but loopback."""

import asyncio
import logging
import os
import secrets
import site
import socket
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from embedserve.cluster.private_home import private_home
from embedserve.core.errors import InvalidArgument, Unavailable
from embedserve.core.limits import MIB
from embedserve.wire.addresses import Address

# Only matrices pass through the object store.
_OBJECT_STORE_BYTES = 256 * MIB
_REACH_TIMEOUT_S = 5.0
_NODE_POLL_S = 2.0
# Ray's own waits suit a network. On one machine, a process that refuses connections is dead.
_QUICK_TO_NOTICE = {
    "RAY_health_check_period_ms": "1000",  # five in a row must fail
    "RAY_gcs_rpc_server_reconnect_timeout_s": "20",
}


def private_environment(home: Path) -> dict[str, str]:
    """The variables under which Ray stays on loopback. They must be set before it is imported.

    At every start, even with statistics off, Ray's head asks cloud metadata addresses which cloud
    it is on, unless it finds a cluster configuration in the home folder. So it is given one.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # `pip install --user` stays importable
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds to loopback, on Linux too
        "RAY_worker_niceness": "0",  # at Ray's 15, any busy process would starve the shards
        # Keeps this machine's other users off Ray's ports, through which anyone could run code.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


@contextmanager
def private_ray(shard_count: int, resources: Mapping[str, float]) -> Iterator[None]:
    """Its processes die with this one, however that ends."""
    with (
        private_home() as home,
        _environment(private_environment(home) | _QUICK_TO_NOTICE),
        _connected(
            "local",  # or Ray would join whichever cluster was last started on this machine
            include_dashboard=False,
            num_cpus=shard_count,
            num_gpus=0,
            resources=dict(resources),
            object_store_memory=_OBJECT_STORE_BYTES,
            _temp_dir=str(home),
        ),
    ):
        yield


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    if address == "auto" and os.environ.get("RAY_ADDRESS") == "local":
        raise InvalidArgument(
            "with RAY_ADDRESS=local, Ray would start a new cluster with open ports; unset it, or "
            "leave out --ray-address for a private one"
        )
    if address != "auto":  # Ray itself would go on trying for minutes
        head = Address.parse(address)
        try:
            socket.create_connection(head, _REACH_TIMEOUT_S).close()
        except OSError as error:
            raise Unavailable(f"cannot reach Ray at {head}: {error.strerror or error}") from None
    with _environment({"RAY_USAGE_STATS_ENABLED": "0"}), _connected(address):
        yield


async def watch_own_node() -> NoReturn:
    """Raises once Ray has lost this process's node, after which no shard can be started.

    If it is Ray's head that has gone, Ray itself ends this process, with status 1.
    """
    import ray

    own = ray.get_runtime_context().get_node_id()
    while True:
        await asyncio.sleep(_NODE_POLL_S)
        nodes = await asyncio.to_thread(ray.nodes)
        if not any(node["NodeID"] == own and node["Alive"] for node in nodes):
            raise Unavailable("Ray's raylet on this machine has died; start the server again")


@contextmanager
def _connected(address: str, **options: Any) -> Iterator[None]:
    """Ray starts on a thread, where no signal interrupts it and it takes over no signal handler.

    The thread stays until the end, since the processes that it has started die with it.
    """
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")  # or Ray warns at each start
    # With its native handler in place, a SIGTERM prints a stack and aborts the process 3 s later.
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"
    # Under `uv run`, Ray would upload the working folder and build an environment for each shard.
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    with ThreadPoolExecutor(1, "embedserve-ray") as thread:
        # A signal while the pool makes its thread would leave one that the pool does not wait for.
        thread.submit(lambda: None).result()
        try:
            thread.submit(_connect, address, options).result()
            yield
        finally:
            thread.submit(_disconnect).result()


def _connect(address: str, options: Mapping[str, Any]) -> None:
    import ray

    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
    except Exception as error:  # a slow start raises no narrower kind
        first_line, *_ = str(error).splitlines() or [repr(error)]
        raise Unavailable(f"cannot start on Ray: {first_line}") from None


def _disconnect() -> None:
    import ray

    ray.shutdown()


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
