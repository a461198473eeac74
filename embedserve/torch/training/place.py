"""Which rank this process is."""

import os
from contextlib import suppress

import torch.distributed

from embedserve import InvalidArgument
from embedserve.client.steps import Place
from embedserve.core.limits import MAX_WORLD_SIZE
from embedserve.core.scalars import as_integer, as_name


def place_in(group: str, rank: int | None, world_size: int | None) -> Place:
    """As given, else as torch.distributed has it, else as torchrun has."""
    as_name(group, "a group's name")
    if rank is None and world_size is None:
        if is_distributed():
            return Place(group, torch.distributed.get_rank(), torch.distributed.get_world_size())
        with suppress(KeyError, ValueError):
            rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if rank is None or world_size is None:
        raise InvalidArgument(
            f"group {group!r} needs rank and world_size: give both, or run under torchrun"
        )
    world_size = as_integer(world_size, f"group {group!r}: world_size", 1, MAX_WORLD_SIZE)
    return Place(group, as_integer(rank, f"group {group!r}: rank", 0, world_size - 1), world_size)


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
