"""The memory-bound operators: `index_add_`, `gather_rows` and `scatter_rows_`."""

import itertools
from collections.abc import Callable, Sequence
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor

import embedserve_kernels as kernels
from loadtests.kernels import limits
from loadtests.kernels.rig import TABLE_BYTES, Rig, Route, short
from loadtests.report import Report

BATCH = 8192
DIMS = (16, 32, 64, 128, 256)
DTYPES = (torch.float32, torch.float16, torch.bfloat16)

Routes = tuple[dict[str, Route], dict[str, Route]]


def _index_add(table: Tensor, values: Tensor, sample: Tensor) -> Routes:
    ours: dict[str, Route] = {
        "ours": lambda keys: kernels.index_add_(table, keys, values),
        "deterministic": lambda keys: kernels.index_add_(table, keys, values, deterministic=True),
    }
    touched, slots = torch.unique(sample.cpu(), return_inverse=True)
    for route in ours.values():
        expected = table[touched].cpu().float().index_add_(0, slots, values.cpu().float())
        route(sample)
        tolerance = max(torch.finfo(table.dtype).eps, 1e-5)
        torch.testing.assert_close(
            table[touched].cpu().float(), expected, rtol=tolerance, atol=1e-3
        )
    return ours, {"index_add_": lambda keys: table.index_add_(0, keys, values)}


def _gather_rows(table: Tensor, out: Tensor, sample: Tensor) -> Routes:
    kernels.gather_rows(table, sample, out=out)
    torch.testing.assert_close(out, table[sample], rtol=0, atol=0)
    return {"ours": lambda keys: kernels.gather_rows(table, keys, out=out)}, {
        "index_select": lambda keys: torch.index_select(table, 0, keys, out=out),
        "indexing": lambda keys: table[keys],
    }


def _scatter_rows(table: Tensor, values: Tensor, sample: Tensor) -> Routes:
    kernels.scatter_rows_(table, sample, values)
    last = {key: position for position, key in enumerate(sample.tolist())}
    torch.testing.assert_close(table[list(last)], values[list(last.values())], rtol=0, atol=0)
    return {"ours": lambda keys: kernels.scatter_rows_(table, keys, values)}, {
        "index_copy_": lambda keys: table.index_copy_(0, keys, values),
        "index_put_": lambda keys: table.index_put_((keys,), values),
    }


# How to check an operator and list its routes; whether it writes to the table; the speed-up to
# reach on a CPU.
OPERATORS: dict[str, tuple[Callable[[Tensor, Tensor, Tensor], Routes], bool, float]] = {
    "index_add_": (_index_add, True, 3.0),
    "gather_rows": (_gather_rows, False, 1.5),
    "scatter_rows_": (_scatter_rows, True, 1.5),
}


def run(rig: Rig, report: Report, operator: str, dims: Sequence[int], label: str) -> None:
    shapes = itertools.product(DTYPES, dims, ("uniform", "zipf"))
    rows, what = [_measure(rig, operator, *shape) for shape in shapes], f"{operator}, {label}"
    report.table(f"{what}: ns per row", rows)
    by_dtype = [
        _summarize(short(dtype), [row for row in rows if row["dtype"] == short(dtype)])
        for dtype in DTYPES
    ]
    overall = _summarize("all", rows)
    report.table(f"{what}: geometric means", [*by_dtype, overall])

    on_cpu = rig.device.type == "cpu"
    if on_cpu:
        report.at_least(f"{what}: speed-up", overall["speed-up"], OPERATORS[operator][2])
    if operator != "index_add_":
        return
    if on_cpu:
        slowdown = geometric_mean(row["deterministic"] / row["ours"] for row in rows)
        report.at_most(f"{what}: deterministic time over fast", slowdown, 1.5)
    else:
        report.at_least(f"{what}: speed-up", overall["speed-up"], 1.2)
    if on_cpu and torch.get_num_threads() == 1:
        report.at_least(f"{what}: speed-up in float32 alone", by_dtype[0]["speed-up"], 2.5)


def _measure(rig: Rig, operator: str, dtype: torch.dtype, dim: int, pattern: str) -> dict[str, Any]:
    prepare, updates, _ = OPERATORS[operator]
    table = rig.table("rows", dtype, TABLE_BYTES // (dim * dtype.itemsize), dim)

    def draw() -> Tensor:
        return rig.keys(pattern, len(table), BATCH)

    ours, theirs = prepare(table, rig.numbers(dtype, BATCH, dim), draw())
    bare = limits.visits(table, updates=updates) if table.is_cpu else {}
    seconds, best = rig.race(ours | bare, theirs, draw)
    row = {
        "dtype": short(dtype),
        "dim": dim,
        "keys": pattern,
        **{name: seconds[name] / BATCH * 1e9 for name in ours},
        "torch": seconds[best] / BATCH * 1e9,
        "torch route": best,
        "speed-up": seconds[best] / seconds["ours"],
    }
    if bare:
        limit_s = limits.fastest(seconds)
        row |= {"limit": limit_s / BATCH * 1e9, "share of limit": limit_s / seconds["ours"]}
    return row


def _summarize(dtype: str, rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    means = (name for name in ("speed-up", "share of limit") if name in rows[0])
    return {
        "dtype": dtype,
        **{name: geometric_mean(row[name] for row in rows) for name in means},
        "worst": min(row["speed-up"] for row in rows),
    }
