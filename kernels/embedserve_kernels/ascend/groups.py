"""Updates grouped by destination, so that each destination has one owner and needs no atomic."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from .language import element, load_row, my_share
from .launch import device_function


@device_function
def group_start(
    keys: tl.tensor, position: tl.tensor, count: tl.tensor, search_steps: tl.tensor
) -> tl.tensor:
    """Where the group that holds `position` starts, by bisection; `count` for `count`."""
    start = tl.minimum(position, count - 1)
    key = tl.load(keys + start)
    stride = tl.full((), 1, tl.int64) << search_steps
    for _ in range(search_steps):
        stride = stride // 2
        earlier = tl.maximum(start - stride, 0)
        start = tl.where(tl.load(keys + earlier) == key, earlier, start)
    return tl.where(position < count, start, count)


@device_function
def my_groups(
    keys: tl.tensor, count: tl.tensor, search_steps: tl.tensor, parts: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """This core's even share of the updates, with each end moved back to a group's start."""
    begin, end = my_share(count, parts)
    return group_start(keys, begin, count, search_steps), group_start(
        keys, end, count, search_steps
    )


@device_function
def load_keys(
    keys: tl.tensor, first: tl.tensor, rows: tl.tensor, count: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A block of `rows` keys, and the key that follows it. After the last comes a larger one."""
    following = tl.load(keys + tl.minimum(first + rows, count - 1))
    return load_row(keys + first, rows, ROWS), tl.where(
        first + rows < count, following, following + 1
    )


@device_function
def is_tail(block: tl.tensor, following: tl.tensor, i: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Whether key `i` of what `load_keys` gave is the last of its group."""
    neighbour = element(block, tl.minimum(i + 1, rows - 1))
    return tl.where(i + 1 < rows, neighbour, following) != element(block, i)


@device_function
def load_order(
    order: tl.tensor, first: tl.tensor, rows: tl.tensor, search_steps: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """Where in the batch a block of keys came from."""
    if search_steps > 0:
        places = load_row(order + first, rows, ROWS)
    else:
        places = first + tl.arange(0, ROWS).to(tl.int64)
    return places


class Groups(NamedTuple):
    """Equal `keys` are neighbours, in batch order; `order` gives each one's place in the batch.

    With no `search_steps`, no key repeats: they are as the batch had them, and `order` is not read.
    """

    keys: Tensor
    order: Tensor
    search_steps: int  # enough to bisect the longest group there can be


def group(indices: Tensor, *, unique: bool = False) -> Groups:
    keys = indices.long()
    if unique:
        return Groups(keys, keys, search_steps=0)
    keys, order = torch.sort(keys, stable=True)
    return Groups(keys, order, search_steps=(len(keys) - 1).bit_length())
