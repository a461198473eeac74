"""Copy `source`, in order, to where `mask` is true, in one launch.

Each core counts the true entries of its part of the mask. After a barrier, the counts before its
own tell it where its part of `source` starts.
"""

import torch
import triton.language as tl
from torch import Tensor

from .chips import Chip
from .language import barrier, extent, load_row, my_share, store_row
from .launch import device_function, tile_kernel
from .tiles import MASK_TILE, plan_elements

# A count is stored as a whole transfer block of int64, since scalar stores share cache lines.
COUNT_LANES = tl.constexpr(4)
MOST_CORES = tl.constexpr(128)


@device_function
def running_count(flags: tl.tensor, DOUBLINGS: tl.constexpr) -> tl.tensor:
    """An inclusive prefix sum, by doubling: `tl.cumsum` needs scratch of many times its input."""
    lanes = tl.arange(0, flags.shape[0])
    total = flags.to(tl.float32)  # the gather insists on floats, and counts this small are exact
    for doubling in range(DOUBLINGS):
        behind = lanes - (1 << doubling)
        total += tl.where(behind >= 0, tl.gather(total, tl.maximum(behind, 0), 0), 0.0)
    return total.to(tl.int32)


@tile_kernel
def fill_where_true(
    target: tl.tensor,
    mask: tl.tensor,
    source: tl.tensor,
    counts: tl.tensor,
    total: tl.int64,
    ELEMENTS: tl.constexpr,
    DOUBLINGS: tl.constexpr,
) -> None:
    """Whole tiles move through the UB, where a prefix sum of the mask places each source value."""
    core = tl.program_id(0)
    begin, end = my_share(total, tl.num_programs(0))
    found = tl.zeros((), tl.int64)
    for first in range(begin, end, ELEMENTS):
        chosen = load_row(mask + first, extent(first, end, ELEMENTS), ELEMENTS)
        found += tl.sum(chosen.to(tl.int32), 0)
    store_row(counts + core * COUNT_LANES, COUNT_LANES, tl.zeros((COUNT_LANES,), tl.int64) + found)
    barrier()
    # Its own count is among these, so that the first core's transfer is not empty.
    copies = load_row(counts, (core + 1) * COUNT_LANES, MOST_CORES * COUNT_LANES)
    used = tl.sum(copies, 0) // COUNT_LANES - found
    for first in range(begin, end, ELEMENTS):
        size = extent(first, end, ELEMENTS)
        flags = load_row(mask + first, size, ELEMENTS).to(tl.int32)
        wanted = tl.sum(flags, 0)
        if wanted > 0:
            window = load_row(source + used, wanted, ELEMENTS)
            placed = tl.gather(window, running_count(flags, DOUBLINGS) - flags, 0)
            kept = load_row(target + first, size, ELEMENTS)
            store_row(target + first, size, tl.where(flags != 0, placed, kept))
        used += wanted


def masked_scatter_(chip: Chip, target: Tensor, mask: Tensor, source: Tensor) -> None:
    plan = plan_elements(chip, len(mask), MASK_TILE)
    cores = min(plan.cores, MOST_CORES.value)
    # The gather within the UB only moves bits, but insists on floats.
    carrier = {2: torch.float16, 4: torch.float32}[target.element_size()]
    fill_where_true.launch(
        cores,
        target.view(carrier),
        mask.view(torch.int8),
        source.view(carrier),
        torch.empty((cores, COUNT_LANES.value), dtype=torch.int64, device=mask.device),
        len(mask),
        ELEMENTS=plan.elements,
        DOUBLINGS=plan.elements.bit_length() - 1,
    )
