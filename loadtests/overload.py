"""Five times the load that a server can serve, for a while, and then none.

python -m loadtests.overload

Two cores cannot send five times as many bytes as they can take in. So the pushes are costly
instead: each refreshes a wide projection. They are unary calls to the gateway, never retried.
"""

import asyncio
import statistics
import sys
import time
from collections import Counter
from typing import Any

import grpc
import numpy as np
import psutil

from embedserve import AsyncClient, AsyncTable
from embedserve.cluster.local import LocalServer
from embedserve.core.limits import MIB
from embedserve.core.tickets import Push
from embedserve.core.updates import Operation, Update
from embedserve.wire.addresses import CHANNEL_OPTIONS, PATHS
from embedserve.wire.messages.pushes import encode_push
from loadtests.report import Report

_ROWS, _DIM, _PROJECTED_DIM = 128, 512, 16_384
_IN_FLIGHT = "32MiB"
_TIMES, _LOAD_S, _DEADLINE_S = 5, 20, 10


async def measure(report: Report, server: LocalServer, client: AsyncClient) -> None:
    table = await client.create_table("costly", _DIM)
    await table.set_projection("wide", np.ones((_DIM, _PROJECTED_DIM), np.float32))
    keys, ones = np.arange(_ROWS), np.ones((_ROWS, _DIM), np.float32)
    message = b"".join(encode_push(Push([Update(table.definition, Operation.ADD, keys, ones)])))
    processes = [server.process.pid, (await client.status()).shards[0].pid]
    outcomes: Counter[str] = Counter()
    channel = grpc.aio.insecure_channel(server.address, CHANNEL_OPTIONS)
    call: Any = channel.unary_unary(PATHS["Push"])

    async def push() -> None:
        outcomes[(await call(message, timeout=_DEADLINE_S).code()).name] += 1

    async def push_for(seconds: float) -> None:
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            await push()

    await asyncio.gather(*(push_for(3) for _ in range(4)))
    capacity, idle_ms = outcomes["OK"] / 3, await _lookup_ms(table)
    pushes, seconds, start = [], [], time.perf_counter()
    for second in range(_LOAD_S):
        before, count = outcomes.copy(), round(_TIMES * capacity)
        for index in range(count):
            await asyncio.sleep(start + second + index / count - time.perf_counter())
            pushes.append(asyncio.create_task(push()))
        resident = sum(psutil.Process(pid).memory_info().rss for pid in processes)
        seconds.append(
            {"second": second + 1, "sent": count, "MiB": resident / MIB, **outcomes - before}
        )
    end = time.perf_counter()
    while await _lookup_ms(table) > 3 * idle_ms and time.perf_counter() < end + 60:
        pass
    recovery_s = time.perf_counter() - end
    await asyncio.gather(*pushes)
    await channel.close()

    applied = float((await table.get(keys)).min())
    report.table(f"{_TIMES} times {capacity:.0f} pushes a second", seconds)
    report.at_most(
        "memory, end over middle", seconds[-1]["MiB"] / seconds[_LOAD_S // 2]["MiB"], 1.05
    )
    report.at_least("share refused", outcomes["RESOURCE_EXHAUSTED"] / len(pushes), 0.6)
    report.at_most("acknowledged and not applied", max(0, outcomes["OK"] - applied), 0)
    report.at_most("seconds until lookups are within 3 times of idle", recovery_s, 10)


async def _lookup_ms(table: AsyncTable) -> float:
    times = []
    for _ in range(9):
        start = time.perf_counter()
        await table.get([1])
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def main() -> int:
    async def connected(server: LocalServer) -> None:
        async with AsyncClient(server.address) as client:
            await measure(report, server, client)

    report = Report("overload", max_bytes_in_flight=_IN_FLIGHT)
    with LocalServer("--shards", "1", "--in-memory", "--max-bytes-in-flight", _IN_FLIGHT) as server:
        asyncio.run(connected(server))
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
