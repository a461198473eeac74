"""`out[b, i, a] = source[b, indices[b, i, a], a]`, one SIMT thread an element."""

import triton.language as tl
from torch import Tensor

from .chips import Chip
from .language import my_share
from .launch import bits, simt_kernel
from .tiles import plan_elements


@simt_kernel
def gather_by_element(
    source: tl.tensor,
    indices: tl.tensor,
    out: tl.tensor,
    total: tl.int64,
    height: tl.int64,
    count: tl.int64,
    width: tl.int64,
    elements_per_index: tl.int64,
    ELEMENTS: tl.constexpr,
) -> None:
    begin, end = my_share(total, tl.num_programs(0))
    for first in range(begin, end, ELEMENTS):
        element = first + tl.arange(0, ELEMENTS).to(tl.int64)
        live = element < end
        index = tl.load(indices + element // elements_per_index, mask=live)
        row = element // (count * width) * height + index
        value = tl.load(source + row * width + element % width, mask=live)
        tl.store(out + element, value, mask=live)


def gather_elements(chip: Chip, source: Tensor, indices: Tensor, out: Tensor) -> None:
    """`indices` has the shape of `out`, or a last axis of 1 to pick whole narrow rows."""
    _, count, width = out.shape
    plan = plan_elements(chip, out.numel())
    sizes = (out.numel(), source.shape[1], count, width, width // indices.shape[2])
    gather_by_element.launch(
        plan.cores, bits(source), indices, bits(out), *sizes, ELEMENTS=plan.elements
    )
