"""Applying gradients: a row's updates are a bag, which is pooled, and then the row takes a step."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from embedserve_kernels.backend import Rule
from embedserve_kernels.cpu.formats import FORMATS
from embedserve_kernels.cpu.indices import Indices, index_at, indices_of
from embedserve_kernels.cpu.intrinsics import LINE_BYTES, read_integer
from embedserve_kernels.cpu.jit import kernel
from embedserve_kernels.cpu.optimizers import read_float, settings_of, step_rows
from embedserve_kernels.cpu.plan import END, Integers, make_plan, work_bytes
from embedserve_kernels.cpu.pool_rows import ABSENT, address_of, sum_bags
from embedserve_kernels.cpu.threads import count_parts, run_parts
from embedserve_kernels.rounding import mix_seed

# Summed gradients wait for their step in the second-level cache.
BLOCK_BYTES = 256 << 10


def apply_gradients_(
    target: Tensor,
    state: Tensor | None,
    indices: Tensor,
    gradients: Tensor,
    rule: Rule,
    *,
    sources: Tensor | None = None,
    scales: Tensor | None = None,
    unique: bool = False,
    deterministic: bool = True,
    keys: Tensor | None = None,
) -> bool:
    count, width = indices.numel(), target.shape[1]
    if not count or not width:
        return False
    form, gradient_form = FORMATS[target.dtype], FORMATS[gradients.dtype]
    row_bytes, state_bytes = width * form.size_bytes, 4 * rule.state_width(width)
    settings, block = settings_of(rule), min(count, 1 + BLOCK_BYTES // (4 * width))
    parts = count_parts(work_bytes(count, row_bytes + state_bytes))

    def apply_part(part: int) -> bool:
        tables = (target.data_ptr(), address_of(state), width, state_bytes)
        share = (part, parts, not unique)
        distinct, firsts, offsets, members, weights = _make_bags(
            indices_of(indices), address_of(sources), address_of(scales), row_bytes, share
        )
        draws = (ABSENT, 0)
        if rule.rounding == "stochastic":
            row_keys = distinct if keys is None else keys.numpy()[firsts]
            draws = (row_keys.ctypes.data, mix_seed(int(rule.seed)))
        rows = (distinct.ctypes.data, len(distinct))
        weights_at = ABSENT if scales is None else weights.ctypes.data
        bags = (offsets.ctypes.data, members.ctypes.data, weights_at, len(members))
        scratch = np.empty(4 * width * block + LINE_BYTES, np.uint8)
        sums = (scratch.ctypes.data + LINE_BYTES) & -LINE_BYTES
        overflowed = False
        for start in range(0, len(distinct), block):
            stop = min(start + block, len(distinct))
            sum_bags(gradient_form, gradients.data_ptr(), width, bags, start, stop, sums)
            overflowed |= step_rows(form, tables, rows, start, stop, sums, settings, draws)
        return overflowed

    return any(run_parts(apply_part, parts))


@kernel
def _make_bags(
    indices: Indices, sources: int, scales: int, row_bytes: int, share: tuple[int, int, bool]
) -> tuple[Integers, Integers, Integers, Integers, NDArray[np.float32]]:
    """A thread's distinct rows, their first updates, and their bags: offsets, members, weights."""
    (part, parts, grouped), total = share, indices[2]
    plan = make_plan(0, row_bytes, indices, part, parts, grouped)
    firsts, links = plan.positions, plan.links
    rows, offsets = np.empty(len(firsts), np.int64), np.empty(len(firsts) + 1, np.int64)
    members, weights = np.empty(total, np.int64), np.empty(total, np.float32)
    offsets[0] = count = 0
    for bag in range(len(firsts)):
        position = firsts[bag]
        rows[bag] = index_at(indices, position)
        while position != END:
            members[count] = read_integer(sources + 8 * position, 8) if sources else position
            if scales:
                weights[count] = read_float(scales + 4 * position)
            count += 1
            position = links[position] if grouped else END
        offsets[bag + 1] = count
    return rows, firsts, offsets, members[:count], weights
