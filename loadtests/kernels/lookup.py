"""The server's key index and gather together, against a bare loop with two dependent misses."""

from collections.abc import Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embedserve.engine.device.host import HostArray
from embedserve.engine.index.key_index import KeyIndex
from embedserve.engine.table.short_cut import find_and_gather
from embedserve_kernels.cpu.intrinsics import (
    LINE_BYTES,
    SEQUENCE_AHEAD_BYTES,
    copy_bytes,
    opaque,
    prefetch,
    read_element,
    read_integer,
)
from embedserve_kernels.cpu.jit import inline, kernel
from loadtests.kernels import limits
from loadtests.kernels.rig import TABLE_BYTES, Rig, Route
from loadtests.report import Report

BATCH = 4096
_ENTRIES_AHEAD = 16
_SHARES = ("share, fetching", "share, copying")

# An address, and a stride or a count.
Span = tuple[int, int]


def run(rig: Rig, report: Report, dims: Sequence[int]) -> None:
    rows = [_measure(rig, dim) for dim in dims]
    report.table("key index and gather: ns per key", rows)
    means = {name: geometric_mean(row[name] for row in rows) for name in _SHARES}
    report.table("key index and gather: geometric means", [means])
    report.at_least("key index and gather: share of the limit", means["share, copying"], 0.8)


def _measure(rig: Rig, dim: int) -> dict[str, Any]:
    table = rig.table("rows", torch.float32, TABLE_BYTES // (4 * dim), dim)
    rows, key_count, index = table.numpy().view(np.uint8), len(table) - 1, KeyIndex()
    index.reserve(key_count)
    slots = index.place(np.arange(key_count)).slots
    whole, out = index.whole, np.empty(BATCH * 4 * dim, np.uint8)
    assert whole
    entries = HostArray(np.dtype(np.int64), (2,))  # as large as the index's, and with no collision
    entries.grow(len(whole[0]))
    spread = len(whole[0]) // len(table)
    entries.array[: spread * key_count : spread, 0] = slots
    entries_at, rows_at = (entries.array.ctypes.data, 16 * spread), (rows.ctypes.data, 4 * dim)
    out_at = out.ctypes.data

    def ours(keys: Tensor) -> None:
        find_and_gather(*whole, rows, keys.numpy(), out)

    def bare(lines: int, copies: bool, keys: Tensor) -> None:
        ahead, batch = limits.rows_ahead(lines, 4 * dim), (keys.data_ptr(), BATCH)
        _two_misses(entries_at, rows_at, batch, ahead, out_at if copies else 0)

    routes: dict[str, Route] = {
        f"{action} {lines}": partial(bare, lines, action == "copying")
        for action in ("fetching", "copying")
        for lines in limits.LINES_AHEAD
    }
    draw = partial(rig.keys, "uniform", key_count, BATCH)
    for route in (ours, partial(bare, 16, True)):
        route(sample := draw())
        np.testing.assert_array_equal(out, rows[slots[sample.numpy()]].ravel())
    seconds, _ = rig.race(routes, {"ours": ours}, draw)
    bare_s = {action: limits.fastest(seconds, action) for action in ("fetching", "copying")}
    return {
        "dim": dim,
        "ours": seconds["ours"] / BATCH * 1e9,
        **{f"limit, {action}": call_s / BATCH * 1e9 for action, call_s in bare_s.items()},
        **{f"share, {action}": call_s / seconds["ours"] for action, call_s in bare_s.items()},
    }


@kernel
def _two_misses(entries: Span, rows: Span, keys: Span, ahead: int, out: int) -> int:
    """Fetch the row that each key's entry names, and copy it to `out` unless that is 0."""
    total, row_bytes, far = 0, rows[1], 2 * ahead
    for i in range(-far - _ENTRIES_AHEAD, keys[1]):
        prefetch(_entry(entries, keys, i + far + _ENTRIES_AHEAD))
        if i + far >= 0:
            prefetch(rows[0] + read_integer(_entry(entries, keys, i + far), 8) * row_bytes)
        if i < 0:
            continue
        row, offset = rows[0] + read_integer(_entry(entries, keys, i), 8) * row_bytes, 0
        soon = rows[0] + read_integer(_entry(entries, keys, i + ahead), 8) * row_bytes
        while offset < row_bytes:
            if offset:
                prefetch(soon + offset)
            if out:
                prefetch(out + i * row_bytes + offset + SEQUENCE_AHEAD_BYTES)
                copy_bytes(out + i * row_bytes + offset, row + offset, LINE_BYTES)
            else:
                total += read_integer(row + offset, 8)
            offset = opaque(offset + LINE_BYTES)
    return total


@inline
def _entry(entries: Span, keys: Span, position: int) -> int:
    key: int = read_element(keys[0], min(position, keys[1] - 1), 8)
    return entries[0] + key * entries[1]
