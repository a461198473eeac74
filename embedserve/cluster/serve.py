"""`embedserve serve`, from the first check to the last flush."""

import asyncio
import logging
import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, cast

import uvloop

from embedserve.cluster.devices import DeviceChoice, choose_here, choose_in_cluster
from embedserve.cluster.ray_session import joined_ray, private_ray, watch_own_node
from embedserve.cluster.signals import STOP_SIGNALS, exit_on_stop_signals
from embedserve.core.allocator import tune_allocator
from embedserve.core.errors import FailedPrecondition, ResourceExhausted
from embedserve.engine.settings import EngineSettings
from embedserve.engine.storage.data_directory import DataDirectory
from embedserve.server.config import Config
from embedserve.server.gateway.gateway import Gateway
from embedserve.server.rpc.access import Access, load_access, toward_primary
from embedserve.server.rpc.descriptors import raise_open_file_limit
from embedserve.server.rpc.grpc_port import check_port
from embedserve.server.shard.control import ShardControl, ShardSettings
from embedserve.wire.addresses import Address
from embedserve.wire.credentials import Credentials

_STOP_TIMEOUT_S = 60.0
_MOST_DEFAULT_SHARDS = 8
_log = logging.getLogger(__name__)


def serve(
    config: Config, on_ready: Callable[[Address], None], device: DeviceChoice | None = None
) -> None:
    """Serve until SIGTERM or SIGINT. Call it in the main thread. `device` overrides `config`."""
    tune_allocator()
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # this process never uses an NPU
    access, toward_shards = load_access(config)
    if config.follow:
        toward_primary(config)  # a bad file is reported now
    for secret in ("EMBEDSERVE_TOKENS", "EMBEDSERVE_FOLLOW_TOKEN"):
        os.environ.pop(secret, None)  # or every process of Ray would inherit it
    check_port(config.listen)
    check_port(config.metrics_listen)
    raise_open_file_limit(config.max_streams)
    exit_on_stop_signals()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        if config.ray_address:
            stack.enter_context(joined_ray(config.ray_address))
            device = device or choose_in_cluster(config.device, _cluster_npu_count())
        device = device or choose_here(config.device)
        _log.info("device: %s (%s)", device.name, device.why)
        shard_count = config.shards or device.npu_count or _default_shard_count()
        _check_npus(config.shards or 0, device)  # before any repartitioning
        if config.spare and device.npu_count:
            raise FailedPrecondition("--spare is for CPUs: a spare process would hold an NPU idle")
        directory = None
        if not config.in_memory:
            directory = DataDirectory.open(config.data_dir, config.shards, shard_count)
            stack.callback(directory.close)
            shard_count = directory.shard_count
        _check_npus(shard_count, device)
        if not config.ray_address:
            stack.enter_context(private_ray(shard_count, {"NPU": device.npu_count}))
        settings = [
            _settings(config, access, i, shard_count, directory) for i in range(shard_count)
        ]
        uvloop.run(_run(config, settings, device, directory, toward_shards, on_ready))


async def _run(
    config: Config,
    settings: list[ShardSettings],
    device: DeviceChoice,
    directory: DataDirectory | None,
    toward_shards: Credentials,
    on_ready: Callable[[Address], None],
) -> None:
    for number in STOP_SIGNALS:  # first, since Ray does not survive an interrupt in its calls
        asyncio.get_running_loop().add_signal_handler(number, lambda: working.cancel())
    # Ray may be imported only once its environment is set.
    from embedserve.cluster.remote_shard import RemoteShard
    from embedserve.cluster.spares import Spares
    from embedserve.cluster.supervisor import start_shards, supervise

    spares = Spares(device, wanted=_wants_spares(config, device))
    shards = [RemoteShard(each, device, spares, config.frozen_after_s) for each in settings]
    controls = cast(list[ShardControl], shards)
    gateway = Gateway(config, controls, directory, settings[0].access, toward_shards)
    coordinator = gateway.coordinator

    async def work() -> None:
        address = await gateway.start()
        await start_shards(shards, coordinator)
        # Side by side, since a shard may die while a follower is still catching up.
        jobs = [supervise(shards[each.id], each, coordinator) for each in coordinator.shards]
        started = list(map(asyncio.create_task, [announce(address), *jobs]))
        tasks.extend(started)
        await asyncio.gather(*started)

    async def announce(address: Address) -> None:
        await gateway.declare_ready()
        storage = f"data in {directory.root}" if directory else "in memory"
        _log.info("%d shard(s), %s; metrics on %s", len(shards), storage, gateway.metrics.address)
        on_ready(address)

    tasks = [asyncio.create_task(work()), asyncio.create_task(watch_own_node())]
    working: asyncio.Future[Any] = asyncio.gather(*tasks)
    try:
        await working
    except asyncio.CancelledError:
        _log.info("stopping")
    finally:
        for task in tasks:
            task.cancel()
        await gateway.stop()
        unflushed = await _stop_shards([entry.control for entry in coordinator.shards if entry.up])
        # All is flushed, and a second signal would only leave temporary files behind.
        for number in STOP_SIGNALS:
            asyncio.get_running_loop().remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)
    if unflushed:
        raise unflushed[0]


async def _stop_shards(shards: list[ShardControl]) -> list[ResourceExhausted]:
    """Returns the failures to flush. A dead shard is not one: the system has its log writes."""
    stops = (asyncio.wait_for(shard.stop(), _STOP_TIMEOUT_S) for shard in shards)
    failures = list(filter(None, await asyncio.gather(*stops, return_exceptions=True)))
    for failure in failures:
        _log.warning("a shard did not stop cleanly: %r", failure)
    return [failure for failure in failures if isinstance(failure, ResourceExhausted)]


def _settings(
    config: Config, access: Access, shard: int, shard_count: int, directory: DataDirectory | None
) -> ShardSettings:
    host = "" if config.ray_address else config.listen.host
    port, stream_port = (
        first + shard if first else 0
        for first in (config.first_shard_port, config.first_stream_port)
    )
    engine = EngineSettings(
        shard,
        shard_count,
        directory.root if directory else None,
        directory.run if directory else "",
        config.fsync,
        config.limits,
        shards_on_machine=1 if config.ray_address else shard_count,
        primary=str(config.follow or ""),
    )
    return ShardSettings(engine, Address(host, port), stream_port, access)


def _wants_spares(config: Config, device: DeviceChoice) -> bool:
    """By default, only on CPUs and with storage, where a restarted shard can recover its rows."""
    if config.spare is None:
        return not config.in_memory and not device.npu_count
    return config.spare


def _check_npus(shard_count: int, device: DeviceChoice) -> None:
    if 0 < device.npu_count < shard_count:
        raise FailedPrecondition(f"{shard_count} shards need an NPU each, but {device.why}")


def _cluster_npu_count() -> int:
    import ray

    return int(ray.cluster_resources().get("NPU", 0))


def _default_shard_count() -> int:
    """Half of the cores: gRPC's threads and the gateway need the rest."""
    return max(1, min(_MOST_DEFAULT_SHARDS, (os.cpu_count() or 1) // 2))
