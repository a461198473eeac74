"""Processor time, of client and shards, for each further shard or table of a call.

The same keys go to few and to many, so the difference is what the further ones cost. The few are
two, since a call to one is not split at all.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial

from loadtests.bench import workloads
from loadtests.bench.bench import OURS, RELEASED, Bench
from loadtests.bench.race import Rounds, race, slopes
from loadtests.bench.tables import KEYS_PER_CALL, TABLES
from loadtests.bench.turns import Turn
from loadtests.bench.versions import Versions, both_versions
from loadtests.keys import uniform

_FEW, _MANY_SHARDS = 2, 4
_KEYS_PER_SHARDED_CALL = 512

_Turns = Mapping[tuple[str, int], Mapping[str, Turn]]  # by version and count, then by operation


def further_shard(bench: Bench) -> None:
    key_count = bench.size.keys // 5  # four servers are filled at once
    with ExitStack() as stack:
        turns = {}
        for shards in (_FEW, _MANY_SHARDS):
            versions = stack.enter_context(both_versions(bench, key_count, shards))
            for version, client in versions.items():
                turns[version, shards] = client.turns(workloads.processor_time)
        shape = (bench.size.batches, _KEYS_PER_SHARDED_CALL)
        _compare(bench, "shard", _MANY_SHARDS, turns, key_count, shape, bound=1 / 5)


def further_table(bench: Bench, versions: Versions) -> None:
    turns = {
        (version, used): client.turns(workloads.processor_time_with_tables, used)
        for used in (_FEW, TABLES)
        for version, client in versions.items()
    }
    shape = (bench.size.batches, KEYS_PER_CALL)
    _compare(bench, "table", TABLES, turns, bench.size.keys, shape, bound=1 / 3)


def _compare(
    bench: Bench,
    unit: str,
    many: int,
    turns: _Turns,
    key_count: int,
    shape: tuple[int, int],
    bound: float,
) -> None:
    draw = partial(uniform, bench.random, key_count, shape)
    title, rows = f"processor time for each further {unit} of a call of {shape[1]} keys", []
    for operation in (workloads.PUSH, workloads.LOOKUP):
        sides = {f"{name}, {count}": each[operation] for (name, count), each in turns.items()}
        calls = race(sides, draw, bench.size.rounds)
        further = Rounds({name: slopes(calls, name, _FEW, many) for name in (OURS, RELEASED)})
        for name in further.seconds:
            row: dict[str, object] = {"call": operation, "side": name}
            for count in (_FEW, many):
                row[f"µs with {count} {unit}s"] = 1e6 * calls.median_s(f"{name}, {count}")
            rows.append(row | {f"µs a further {unit}": 1e6 * further.median_s(name)})
        what = f"{title}, {operation}: time of {OURS} over {RELEASED}"
        bench.report.at_most(what, further.speedup(RELEASED, over=OURS), bound)
    bench.report.table(title, rows)
