"""Overwrite single elements or narrow rows, one SIMT thread an element; the last writer wins.

Neighbouring threads take neighbouring destinations, so a run of consecutive indices is written as
one run of consecutive addresses.
"""

import triton.language as tl
from torch import Tensor

from .chips import Chip
from .groups import group
from .language import my_share
from .launch import bits, simt_kernel
from .tiles import plan_elements


@simt_kernel
def scatter_tail_elements(
    target: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    search_steps: tl.int64,
    values: tl.tensor,
    index_base: tl.int64,
    count: tl.int64,
    width: tl.int64,
    ELEMENTS: tl.constexpr,
) -> None:
    begin, end = my_share(count * width, tl.num_programs(0))
    for first in range(begin, end, ELEMENTS):
        element = first + tl.arange(0, ELEMENTS).to(tl.int64)
        live = element < end
        position = element // width
        column = element % width
        key = tl.load(keys + position, mask=live)
        following = tl.load(keys + position + 1, mask=live & (position + 1 < count), other=-1)
        wins = live & (key != following)
        place = tl.where(search_steps > 0, tl.load(order + position, mask=wins), position)
        value = tl.load(values + place * width + column, mask=wins)
        tl.store(target + (key - index_base) * width + column, value, mask=wins)


def scatter_elements_(
    chip: Chip,
    target: Tensor,
    indices: Tensor,
    values: Tensor,
    *,
    index_base: int = 0,
    unique: bool = False,
) -> None:
    """`target` and `values` are 2-D."""
    plan = plan_elements(chip, values.numel())
    scatter_tail_elements.launch(
        plan.cores,
        bits(target),
        *group(indices, unique=unique),
        bits(values),
        index_base,
        *values.shape,
        ELEMENTS=plan.elements,
    )
