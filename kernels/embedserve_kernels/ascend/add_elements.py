"""Atomic adds of single elements and narrow rows, one SIMT thread an element."""

import triton.language as tl
from torch import Tensor

from .chips import Chip
from .language import my_share
from .launch import simt_kernel
from .tiles import plan_elements


@simt_kernel
def add_elements(
    target: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    alpha: tl.tensor,
    index_base: tl.int64,
    total: tl.int64,
    height: tl.int64,
    count: tl.int64,
    width: tl.int64,
    ELEMENTS: tl.constexpr,
) -> None:
    begin, end = my_share(total, tl.num_programs(0))
    for first in range(begin, end, ELEMENTS):
        element = first + tl.arange(0, ELEMENTS).to(tl.int64)
        live = element < end
        update = element // width
        index = tl.load(indices + update % count, mask=live) - index_base
        row = update // count * height + index
        scaled = tl.load(values + element, mask=live) * alpha
        tl.atomic_add(target + row * width + element % width, scaled, mask=live, sem="relaxed")


def add_elements_atomically(
    chip: Chip, target: Tensor, indices: Tensor, values: Tensor, scale: float, index_base: int = 0
) -> None:
    """`target` is float32 or int32, shaped as for `index_add_`."""
    height, width = target.shape[-2:]
    plan = plan_elements(chip, values.numel())
    sizes = (values.numel(), height, len(indices), width)
    add_elements.launch(
        plan.cores, target, indices, values, scale, index_base, *sizes, ELEMENTS=plan.elements
    )
