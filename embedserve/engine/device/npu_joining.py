"""Makes one launch of the same step on several tables.

An NPU has one address space, and its row kernels never ask how long a table is. So tables that lie
a whole number of rows apart are one long table with gaps, which starts with the lowest of them.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import numpy as np

from embedserve.core.dtypes import Array
from embedserve.core.histogram import Histogram

# Host arrays that are one array on the device, each after the one before.
Parts: TypeAlias = tuple[Array, ...]


class Joinable(NamedTuple):
    """A step whose first array is slots of one table, and which touches no other.

    Steps with equal `call` differ only in their arrays and table. With `has_bags`, the second array
    is offsets into the first.
    """

    call: Hashable
    address: int
    row_bytes: int
    has_bags: bool


@dataclass(slots=True)
class Held:
    """`launch` takes `inputs` on the device, then the array that is to fill any `output`."""

    inputs: list[Parts]
    launch: Callable[..., object]
    seconds: Histogram | None
    output: Parts = ()
    joinable: Joinable | None = None


def joined(steps: Sequence[Held]) -> Iterator[Held]:
    """Fewer steps with the same effect. None passes a step that may touch its table."""
    alike: dict[Hashable, list[tuple[Joinable, Held]]] = {}
    addresses: set[int] = set()
    for step in steps:
        table = step.joinable
        if table is None or table.address in addresses:
            yield from map(_join, alike.values())
            alike, addresses = {}, set()
        if table is None:
            yield step
        else:
            addresses.add(table.address)
            types = tuple(array.dtype for (array,) in step.inputs)
            kind = (table.call, types, table.address % table.row_bytes, id(step.seconds))
            alike.setdefault(kind, []).append((table, step))
    yield from map(_join, alike.values())


def _join(alike: list[tuple[Joinable, Held]]) -> Held:
    first, lowest = min(alike, key=lambda pair: pair[0].address)
    if len(alike) == 1:
        return lowest
    tables, steps = zip(*alike, strict=True)
    by_position = zip(*(step.inputs for step in steps), strict=True)
    inputs: list[Parts] = [sum(parts, ()) for parts in by_position]
    inputs[0] = tuple(
        np.add(slots, (table.address - first.address) // first.row_bytes, dtype=np.int64)
        for slots, table in zip(inputs[0], tables, strict=True)
    )
    if first.has_bags:
        *starts, end = accumulate(map(len, inputs[0]), initial=0)
        shifted = (offsets[:-1] + start for offsets, start in zip(inputs[1], starts, strict=True))
        inputs[1] = (*shifted, np.array([end], inputs[1][0].dtype))
    output = tuple(part for step in steps for part in step.output)
    return Held(inputs, lowest.launch, lowest.seconds, output)
