"""Two cores cannot show a rate grow with shards, but they can show what each row costs."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import product

import numpy as np
import psutil

from embedserve.core.dtypes import Array, Keys
from loadtests.bench.bench import DIM, ROWS, Bench
from loadtests.bench.ours import Ours, connected, in_memory
from loadtests.bench.sizing import GIB, Cost, Deployment, Usage, size
from loadtests.bench.subject import Subject
from loadtests.bench.turns import Sample, one_at_a_time
from loadtests.report import Report, Row

_SHARDS = (1, 2, 4, 8)
_BATCH_ROWS = (ROWS, ROWS // 8)  # two sizes tell a message's cost from a row's
_IDLE_S = 3.0
_OPERATIONS = _PUSH, _LOOKUP = "push", "lookup"
_PLACES = _CLIENT, _SHARD = "client", "shards"
_DEPLOYMENTS = [
    Deployment(rows, {_PUSH: pushed, _LOOKUP: 2 * pushed}, rows_per_call)
    for rows, pushed in ((200_000_000, 1e6), (10_000_000_000, 4e6))
    for rows_per_call in (ROWS, 16 * ROWS)
]

_Usages = Mapping[tuple[str, str], list[Usage]]  # by operation and place


def scale_out(bench: Bench) -> None:
    usages: _Usages = defaultdict(list)
    idle = []
    for shards in _SHARDS:
        with in_memory(shards) as server, connected(server.address, bench.loop) as store:
            ours = Subject(store, bench.size.keys, DIM)
            own = [psutil.Process(shard.pid) for shard in store.client.status().shards]
            for operation, rows in product(_OPERATIONS, _BATCH_ROWS):
                seconds = _seconds_per_call(bench, ours, own, operation, rows)
                for place, each in zip(_PLACES, seconds, strict=True):
                    usages[operation, place].append(Usage(shards, rows, each))
            idle.append(_idle(psutil.Process(server.process.pid), own))
    bench.report.table("processor time, ns a row", _by_shards(usages))
    bench.report.table("processor time when idle, % of a core", idle)
    _show_model(bench.report, usages)


def _seconds_per_call(
    bench: Bench, ours: Subject[Ours], shards: Sequence[psutil.Process], operation: str, rows: int
) -> list[float]:
    """In the client and in all shards. Lookups go one at a time, so that none share a message."""
    spent = partial(_spent_s, [[psutil.Process()], shards])

    def turn(batches: Keys) -> Array:
        if operation == _PUSH:
            seconds = spent(partial(ours.store.add_all, batches, ours.reference.values(rows)))
            ours.check_pushed(batches)
        else:
            sample = Sample[Array](batches)
            seconds = spent(partial(one_at_a_time(ours.store.get), batches, sample.take))
            sample.check(ours.reference.check)
        return seconds / len(batches)

    _warm_up, *turns = (turn(bench.draw("uniform", bench.size.batches, rows)) for _ in range(4))
    return list(map(float, np.mean(turns, axis=0)))


def _idle(gateway: psutil.Process, shards: Sequence[psutil.Process]) -> Row:
    ray = [process for process in gateway.children(recursive=True) if process not in shards]
    groups = {"all shards": shards, "gateway": [gateway], "Ray's processes": ray}
    shares = _spent_s(list(groups.values()), partial(time.sleep, _IDLE_S)) / _IDLE_S
    return {"shards": len(shards), **dict(zip(groups, (100 * shares).tolist(), strict=True))}


def _spent_s(groups: Sequence[Sequence[psutil.Process]], work: Callable[[], object]) -> Array:
    """Each group's user and system time while `work` runs."""
    before = list(map(_so_far_s, groups))
    work()
    changes = zip(before, map(_so_far_s, groups), strict=True)
    return np.array([sum(now[pid] - then[pid] for pid in now) for then, now in changes])


def _so_far_s(processes: Sequence[psutil.Process]) -> dict[int, float]:
    seconds = {}
    for process in processes:
        with suppress(OSError):  # Ray ends its idle workers
            # Linux's clock for a process, which counts nanoseconds where /proc counts 10 ms.
            seconds[process.pid] = time.clock_gettime(~process.pid << 3 | 2)
    return seconds


def _by_shards(usages: _Usages) -> list[Row]:
    table: dict[tuple[int, int], dict[str, object]] = {}
    for (operation, place), measured in usages.items():
        for shards, rows, seconds in measured:
            row = table.setdefault((-rows, shards), {"rows a call": rows, "shards": shards})
            row[f"{operation}, in the {place}"] = 1e9 * seconds / rows
    return [table[key] for key in sorted(table)]


def _show_model(report: Report, usages: _Usages) -> None:
    costs: dict[str, dict[str, Cost]] = {place: {} for place in _PLACES}
    fits: list[Row] = []
    for (operation, place), measured in usages.items():
        split = [usage for usage in measured if usage.shards > 1]  # one shard needs no splitting
        cost = costs[place][operation] = Cost.fit(split)
        fitted = {"µs a message": 1e6 * cost.message_s, "ns a row": 1e9 * cost.row_s}
        error = {"worst error, %": 100 * cost.worst_error(split)}
        fits.append({"cost": f"{operation}, in the {place}", **fitted, **error})
    report.table("model: costs fitted to 2, 4 and 8 shards", fits)
    any_one = _DEPLOYMENTS[0]
    report.table(
        f"model, not measured: in-memory shards of one core and {any_one.shard_bytes // GIB} GiB, "
        f"using up to {any_one.most_core_used:.0%} and {any_one.most_memory_used:.0%} of them",
        [_describe(each) | size(each, costs[_CLIENT], costs[_SHARD]) for each in _DEPLOYMENTS],
    )


def _describe(deployment: Deployment) -> dict[str, object]:
    rates = {f"{name}, M rows/s": n / 1e6 for name, n in deployment.rows_per_second.items()}
    return {
        "million rows": deployment.rows // 10**6,
        **rates,
        "rows a call": deployment.rows_per_call,
    }
