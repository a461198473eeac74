"""Updates grouped by destination, so that each destination has one owner and needs no atomic."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from .language import my_share
from .launch import device_function


@device_function
def group_start(
    keys: tl.tensor, position: tl.tensor, count: tl.tensor, halvings: tl.tensor
) -> tl.tensor:
    """Where the group that holds `position` starts, by bisection; `count` for `count`."""
    start = tl.minimum(position, count - 1)
    key = tl.load(keys + start)
    stride = tl.full((), 1, tl.int64) << halvings
    for _ in range(halvings):
        stride = stride // 2
        earlier = tl.maximum(start - stride, 0)
        start = tl.where(tl.load(keys + earlier) == key, earlier, start)
    return tl.where(position < count, start, count)


@device_function
def my_groups(
    keys: tl.tensor, count: tl.tensor, halvings: tl.tensor, parts: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """This core's even share of the updates, with each end moved back to a group's start."""
    begin, end = my_share(count, parts)
    return group_start(keys, begin, count, halvings), group_start(keys, end, count, halvings)


@device_function
def is_tail(keys: tl.tensor, position: tl.tensor, key: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Whether `position`, which holds `key`, is the last of its group."""
    following = tl.minimum(position + 1, count - 1)
    return (following == position) | (tl.load(keys + following) != key)


class Groups(NamedTuple):
    """Equal `keys` are neighbours, in batch order; `order` gives each one's place in the batch."""

    keys: Tensor
    order: Tensor
    halvings: int  # enough to bisect the longest group there can be


def group(indices: Tensor, *, unique: bool = False) -> Groups:
    keys = indices.long()
    if unique:
        return Groups(keys, torch.arange(len(keys), device=keys.device), halvings=0)
    keys, order = torch.sort(keys, stable=True)
    return Groups(keys, order, halvings=(len(keys) - 1).bit_length())
