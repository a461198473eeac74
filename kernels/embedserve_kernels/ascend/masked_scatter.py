"""Copy `source`, in order, to where `mask` is true.

Each core counts the true entries of its part of the mask; the counts before its own then tell it
where its part of `source` starts. The barrier between the two steps is a second launch.
"""

import torch
import triton.language as tl
from torch import Tensor

from .chips import Chip
from .language import extent, load_row, my_share, store_row
from .launch import tile_kernel
from .tiles import MASK_TILE, plan_elements


@tile_kernel
def count_true(mask: tl.tensor, counts: tl.tensor, total: tl.int64, ELEMENTS: tl.constexpr) -> None:
    begin, end = my_share(total, tl.num_programs(0))
    found = tl.zeros((), tl.int64)
    for first in range(begin, end, ELEMENTS):
        flags = load_row(mask + first, extent(first, end, ELEMENTS), ELEMENTS)
        found += tl.sum(flags.to(tl.int32), 0)
    tl.store(counts + tl.program_id(0), found)


@tile_kernel
def fill_where_true(
    target: tl.tensor,
    mask: tl.tensor,
    source: tl.tensor,
    counts: tl.tensor,
    total: tl.int64,
    ELEMENTS: tl.constexpr,
) -> None:
    """Whole tiles move through the UB, where a prefix sum of the mask places each source value."""
    begin, end = my_share(total, tl.num_programs(0))
    used = tl.zeros((), tl.int64)
    for core in range(tl.program_id(0)):
        used += tl.load(counts + core)
    for first in range(begin, end, ELEMENTS):
        size = extent(first, end, ELEMENTS)
        flags = load_row(mask + first, size, ELEMENTS).to(tl.int32)
        wanted = tl.sum(flags, 0)
        if wanted > 0:
            window = load_row(source + used, wanted, ELEMENTS)
            placed = tl.gather(window, tl.cumsum(flags, 0) - flags, 0)
            kept = load_row(target + first, size, ELEMENTS)
            store_row(target + first, size, tl.where(flags != 0, placed, kept))
        used += wanted


def masked_scatter_(chip: Chip, target: Tensor, mask: Tensor, source: Tensor) -> None:
    plan = plan_elements(chip, len(mask), MASK_TILE)
    flags = mask.view(torch.int8)
    # The gather within the UB only moves bits, but insists on floats.
    carrier = {2: torch.float16, 4: torch.float32}[target.element_size()]
    target, source = target.view(carrier), source.view(carrier)
    counts = torch.empty(plan.cores, dtype=torch.int64, device=mask.device)
    count_true.launch(plan.cores, flags, counts, len(mask), ELEMENTS=plan.elements)
    fill_where_true.launch(
        plan.cores, target, flags, source, counts, len(mask), ELEMENTS=plan.elements
    )
