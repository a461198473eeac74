"""What the machine can do with nothing else to do: visit random rows, and multiply and add.

A bare loop touches one word of each cache line. It runs with several ways to prefetch, and the
fastest is the limit.
"""

import timeit
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from embedserve_kernels.cpu.arrays import Array
from embedserve_kernels.cpu.formats import FLOAT32
from embedserve_kernels.cpu.host import HAS_AVX512
from embedserve_kernels.cpu.intrinsics import (
    LINE_BYTES,
    opaque,
    prefetch,
    read_element,
    read_integer,
    write_integer,
)
from embedserve_kernels.cpu.jit import kernel
from embedserve_kernels.cpu.simd import load, multiply_add, splat, store
from embedserve_kernels.cpu.threads import run_parts
from loadtests.kernels.rig import LARGE_BATCH, TABLE_BYTES, Rig, Route
from loadtests.report import Report

LINES_AHEAD = (16, 48, 128, 256)
_ROW_BYTES = (32, 64, 128, 256, 512, 1024)
_LANES = 64 if HAS_AVX512 else 32  # four registers; three such keep the multipliers busy
_STEPS = 1_000_000


def visits(table: Tensor, *, updates: bool) -> dict[str, Route]:
    """The bare loops over `table`, on as many threads as torch has. No row changes."""
    address, row_bytes = table.data_ptr(), table[0].nbytes

    def visit(lines: int, lead: int, staggers: bool, keys: Tensor) -> None:
        rows, parts = keys.numpy(), torch.get_num_threads()
        share, ahead = -(-len(rows) // parts), rows_ahead(lines, row_bytes)
        shares = [rows[part * share : (part + 1) * share] for part in range(parts)]
        way = (ahead, lead * ahead, staggers, updates)
        run_parts(lambda part: _visit_rows(address, row_bytes, shares[part], *way), parts)

    routes: dict[str, Route] = {
        f"limit {lines}, {lead}": partial(visit, lines, lead, False)
        for lines in LINES_AHEAD
        for lead in (1, 2)
    }
    return routes | {"limit, staggered": partial(visit, 64, 6, True)}


def rows_ahead(lines: int, row_bytes: int) -> int:
    return max(1, lines * LINE_BYTES // max(row_bytes, LINE_BYTES))


def fastest(seconds: Mapping[str, float], prefix: str = "limit") -> float:
    return min(call_s for name, call_s in seconds.items() if name.startswith(prefix))


def run(rig: Rig, report: Report, threads: Sequence[int]) -> None:
    rows = []
    for row_bytes in _ROW_BYTES:
        table = rig.table("rows", torch.float32, TABLE_BYTES // row_bytes, row_bytes // 4)
        draw = partial(rig.keys, "uniform", len(table), LARGE_BATCH)
        row: dict[str, float] = {"bytes": row_bytes}
        for action in ("fetch", "update"):
            routes = visits(table, updates=action == "update")
            for count, seconds in rig.race_threads(routes, draw, threads).items():
                row[f"{action} on {count}"] = fastest(seconds) / LARGE_BATCH * 1e9
        rows.append(row)
    report.table("the limit for random rows, by threads: ns per row", rows)
    report.table(
        "the limit for float32 multiply-adds",
        [{"threads": count, "GFLOP/s": _peak_flops(count) / 1e9} for count in threads],
    )


def _peak_flops(threads: int) -> float:
    """The best of many short runs, with all numbers in registers."""

    def multiply_adds() -> None:
        run_parts(lambda _: _multiply_add(np.ones(3 * _LANES, np.float32), 0.5), threads)

    return (
        threads * 2 * 3 * _LANES * _STEPS / min(timeit.repeat(multiply_adds, number=1, repeat=50))
    )


@kernel
def _visit_rows(
    table: int, row_bytes: int, rows: Array, ahead: int, far: int, staggers: bool, updates: bool
) -> int:
    """A row's first line is prefetched `far` rows early, and its others `ahead` rows early.

    If it `staggers`, the row's earlier quarters go further ahead than its later ones.
    """
    total, at, last = 0, rows.ctypes.data, len(rows) - 1
    quarter_shift = int(np.log2(row_bytes)) - 2
    for i in range(len(rows)):
        prefetch(table + read_element(at, min(i + far, last), 8) * row_bytes)
        row, offset = table + rows[i] * row_bytes, 0
        soon = table + read_element(at, min(i + ahead, last), 8) * row_bytes
        while offset < row_bytes:
            if offset:
                if staggers:
                    distance = (4 - (offset >> quarter_shift)) * ahead
                    soon = table + read_element(at, min(i + distance, last), 8) * row_bytes
                prefetch(soon + offset)
            word = read_integer(row + offset, 8)
            if updates:
                write_integer(row + offset, opaque(word))
            total, offset = total + word, opaque(offset + LINE_BYTES)
    return total


@kernel
def _multiply_add(out: Array, factor: float) -> None:
    at, size, factors = out.ctypes.data, 4 * _LANES, splat(FLOAT32, factor, _LANES)
    a, b = load(FLOAT32, at, _LANES), load(FLOAT32, at + size, _LANES)
    c = load(FLOAT32, at + 2 * size, _LANES)
    for _ in range(_STEPS):
        a, b = multiply_add(a, factors, factors), multiply_add(b, factors, factors)
        c = multiply_add(c, factors, factors)
    store(FLOAT32, at, a + b + c)
