"""`gather_matmul_scatter` against the unfused ways to do it in torch."""

import itertools
import timeit
from collections.abc import Callable, Sequence
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor

import embedserve_kernels as kernels
from loadtests.kernels.rig import TABLE_BYTES, Rig, Route, short
from loadtests.report import Report

Grid = tuple[Sequence[int], Sequence[int], Sequence[int]]

# J, K and N.
GRID: Grid = ((128, 1024, 4096), (16, 64, 256, 768, 2048), (16, 64, 256, 1024))
QUICK_GRID: Grid = ((1024,), (16, 256, 2048), (16, 256))
DTYPES = (torch.float32, torch.float16)


def run(rig: Rig, report: Report, dtype: torch.dtype, grid: Grid, label: str) -> None:
    what = f"gather_matmul_scatter, {short(dtype)}, {label}"
    rows = [_measure(rig, dtype, *shape) for shape in itertools.product(*grid)]
    report.table(f"{what}: microseconds per call", rows)
    speed_ups = [row["speed-up"] for row in rows]
    on_cpu = rig.device.type == "cpu"
    report.at_least(f"{what}: speed-up", geometric_mean(speed_ups), 1.7 if on_cpu else 1.2)
    if on_cpu:
        report.at_least(f"{what}: worst shape", min(speed_ups), 1.0)


def _measure(rig: Rig, dtype: torch.dtype, count: int, depth: int, width: int) -> dict[str, Any]:
    rows = TABLE_BYTES // (max(depth, width) * dtype.itemsize)
    a, out = rig.table("a", dtype, rows, depth), rig.table("out", dtype, rows, width)
    b = rig.numbers(dtype, depth, width) / depth**0.5

    def draw() -> Tensor:
        return rig.keys("distinct", rows, count)

    # The NPU's target counts zeroing the result. On a CPU that would be all that is measured.
    given = out if rig.device.type == "cpu" else None

    def fused(keys: Tensor) -> Tensor:
        if given is None:  # torch's routes also need unique keys, and do not wait for a check
            return kernels.gather_matmul_scatter(a, b, keys, unique=True, check_indices=False)
        return kernels.gather_matmul_scatter(a, b, keys, out=given)

    sample = draw()
    got, expected = fused(sample)[sample].cpu().float(), a[sample].cpu().float() @ b.cpu().float()
    torch.testing.assert_close(got, expected, rtol=torch.finfo(dtype).eps, atol=1e-4)
    seconds, best = rig.race({"ours": fused}, _unfused_routes(a, b, given, count), draw)
    return {
        "J": count,
        "K": depth,
        "N": width,
        "ours": seconds["ours"] * 1e6,
        "torch": seconds[best] * 1e6,
        "torch route": best,
        "speed-up": seconds[best] / seconds["ours"],
        "GFLOP/s": 2 * count * depth * width / seconds["ours"] / 1e9,
    }


def _unfused_routes(a: Tensor, b: Tensor, out: Tensor | None, count: int) -> dict[str, Route]:
    """Each gets its buffers, and `b` in float32, made beforehand."""
    gathered, product = a.new_empty(count, len(b)), a.new_empty(count, b.shape[1])
    wide_gathered, wide_b, wide_product = gathered.float(), b.float(), product.float()

    def native(keys: Tensor) -> Tensor:
        return torch.mm(torch.index_select(a, 0, keys, out=gathered), b, out=product)

    def widened(keys: Tensor) -> Tensor:
        wide_gathered.copy_(torch.index_select(a, 0, keys, out=gathered))
        return product.copy_(torch.mm(wide_gathered, wide_b, out=wide_product))

    def result() -> Tensor:
        return a.new_zeros(len(a), b.shape[1]) if out is None else out

    def scattered(name: str, multiply: Callable[[Tensor], Tensor]) -> dict[str, Route]:
        return {
            f"{name}, index_copy_": lambda keys: result().index_copy_(0, keys, multiply(keys)),
            f"{name}, index_put_": lambda keys: result().index_put_((keys,), multiply(keys)),
        }

    if a.dtype == torch.float32:
        return scattered("mm", native)
    routes = scattered("float32 mm", widened)
    return routes if _native_is_hopeless(b) else routes | scattered("mm", native)


def _native_is_hopeless(b: Tensor) -> bool:
    """Without hardware for it, torch takes up to minutes over one half-precision product."""
    if b.device.type != "cpu":
        return False

    def seconds(matrix: Tensor) -> float:
        rows = matrix.new_ones(16, len(matrix))
        return min(timeit.repeat(lambda: rows @ matrix, number=1, repeat=2))

    return seconds(b) > 10 * seconds(b.float())
