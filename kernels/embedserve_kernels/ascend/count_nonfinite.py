"""How many of the rows `source[indices[i]]` hold a NaN or an infinity."""

import torch
import triton.language as tl
from torch import Tensor

from .chips import Chip
from .language import INDEX_BLOCK, element, extent, load_row, my_share
from .launch import bits, tile_kernel
from .tiles import plan_whole_rows

# A value is not finite when all of these bits are set.
_EXPONENT_BITS = {torch.float32: 0x7F800000, torch.float16: 0x7C00, torch.bfloat16: 0x7F80}


@tile_kernel
def count_full_exponents(
    source: tl.tensor,
    indices: tl.tensor,
    counts: tl.tensor,
    exponent_bits: tl.int32,
    count: tl.int64,
    width: tl.int64,
    COLUMNS: tl.constexpr,
) -> None:
    begin, end = my_share(count, tl.num_programs(0))
    found = tl.zeros((), tl.int64)
    for first in range(begin, end, INDEX_BLOCK):
        rows = extent(first, end, INDEX_BLOCK)
        block = load_row(indices + first, rows, INDEX_BLOCK)
        for i in range(rows):
            row = source + element(block, i) * width
            largest = 0
            for column in range(0, width, COLUMNS):
                piece = load_row(row + column, extent(column, width, COLUMNS), COLUMNS)
                largest = tl.maximum(largest, tl.max(piece.to(tl.int32) & exponent_bits, 0))
            found += (largest == exponent_bits).to(tl.int64)
    tl.store(counts + tl.program_id(0), found)


def count_nonfinite_rows(chip: Chip, source: Tensor, indices: Tensor) -> int:
    count, width = len(indices), source.shape[1]
    plan = plan_whole_rows(chip, count, width)
    counts = torch.empty(plan.cores, dtype=torch.int64, device=source.device)
    count_full_exponents.launch(
        plan.cores,
        bits(source),
        indices.long(),
        counts,
        _EXPONENT_BITS[source.dtype],
        count,
        width,
        COLUMNS=plan.columns,
    )
    return int(counts.cpu().sum())
