"""A gateway and its shards on real ports, in a thread of this process. It starts without Ray."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack

from embedserve.cluster.serve import _settings
from embedserve.engine.device.cpu import CpuDevice
from embedserve.engine.storage.data_directory import DataDirectory
from embedserve.server.config import Config
from embedserve.server.gateway.gateway import Gateway
from embedserve.server.rpc.access import load_access
from embedserve.server.shard.server import ShardServer


class InProcessServer:
    """`settings` are those of `Config`; without a `data_dir` it is in memory. It is made ready."""

    def __init__(self, **settings):
        ports = {"listen": "127.0.0.1:0", "metrics_listen": "127.0.0.1:0"}
        self._config = Config(**ports | {"shards": 1} | settings)
        self._is_stored, self._ready, self._stopping = "data_dir" in settings, Future(), Future()
        self._thread = ThreadPoolExecutor(1)
        self._serving = self._thread.submit(asyncio.run, self._serve())
        self._serving.add_done_callback(self._note_end)
        self._ready.result()

    def stop(self):
        if not self._stopping.done():
            self._stopping.set_result(None)
            self._serving.result()
            self._thread.shutdown()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def _note_end(self, serving):
        if not self._ready.done():
            self._ready.set_exception(serving.exception())

    async def _serve(self):
        config, directory, shards = self._config, None, []
        access, toward_shards = load_access(config)
        async with AsyncExitStack() as stack:
            if self._is_stored:
                directory = DataDirectory.open(config.data_dir, config.shards, config.shards)
                stack.callback(directory.close)
            for shard in range(config.shards):
                settings = _settings(config, access, shard, config.shards, directory)
                shards.append(await ShardServer.start(settings, CpuDevice(), "127.0.0.1"))
                stack.push_async_callback(shards[-1].stop)
            gateway = Gateway(config, shards, directory, access, toward_shards)
            stack.push_async_callback(gateway.stop)
            self.address = str(await gateway.start())
            self.metrics_address = str(gateway.metrics.address)
            for entry in gateway.coordinator.shards:
                await gateway.coordinator.admit(entry)
            await gateway.declare_ready()
            self._ready.set_result(None)
            await asyncio.wrap_future(self._stopping)
