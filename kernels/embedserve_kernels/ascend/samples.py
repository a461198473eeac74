"""Small calls that between them launch every kernel in every type and tile.

Warming up runs them, the self-check compares them with the reference, and the tests compile them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import get_args

import torch
from torch import Tensor

from ..arguments import DTYPES, FLOATS
from ..backend import SCORE_BLOCK, Backend, Reduction, Rule
from .tiles import (
    COLUMN_BLOCK,
    LONGEST_RESIDENT_ROW,
    MATMUL_DEPTHS,
    NARROWEST_ROW,
    QUERY_TILES,
    ROW_TILE_COLUMNS,
    SCORE_DEPTH,
)

LIBRARY_ONLY = ("masked_scatter_",)

_HEIGHT = 32
# Just under each tile's size, so that every mask has something to cut off.
_WIDTHS = tuple(columns - 1 for columns in (NARROWEST_ROW, *ROW_TILE_COLUMNS))
_DEPTHS = (MATMUL_DEPTHS[0] - 1, LONGEST_RESIDENT_ROW - 1, LONGEST_RESIDENT_ROW + 1)
# Only a transform keeps longer rows on the chip. Its matrix is square, so these are the shortest.
_TRANSFORM_WIDTHS = tuple(depth + 1 for depth in MATMUL_DEPTHS[1:-1])


@dataclass(frozen=True)
class Call:
    operator: str
    arguments: tuple[Tensor | None, ...]
    options: dict[str, object] = field(default_factory=dict)

    def run(self, backend: Backend, device: torch.device) -> list[Tensor]:
        """Call `backend` on copies of the arguments, and return the copies and any count."""
        given = [None if t is None else t.to(device, copy=True) for t in self.arguments]
        result = getattr(backend, self.operator)(*given, **self.options)
        copies = [t for t in given if t is not None]
        return [*copies, torch.tensor(result)] if type(result) is int else copies

    def __str__(self) -> str:
        given = (t for t in self.arguments if t is not None)
        tensors = (f"{t.dtype}{list(t.shape)}".removeprefix("torch.") for t in given)
        options = (f"{name}={value}" for name, value in self.options.items())
        return f"{self.operator}({', '.join((*tensors, *options))})"


def sample_calls(index_type: torch.dtype = torch.int64) -> Iterator[Call]:
    """Their values are small integers, so that any order of summing gives the same bits."""
    for dtype in DTYPES:
        for width in _WIDTHS:
            yield from _row_calls(dtype, width, index_type)
        yield from _element_calls(dtype, index_type)
    indices = torch.tensor([2, 0, 2], dtype=index_type)
    for dtype, k in product(FLOATS, _DEPTHS):
        a, b, out = (small_integers(dtype, *shape) for shape in ((3, k), (k, 9), (3, 9)))
        yield Call("gather_matmul_scatter", (a, b, indices, out))
    for dtype, width in product(FLOATS, _TRANSFORM_WIDTHS):
        rows, matrix = small_integers(dtype, 3, width), small_integers(dtype, width, width)
        yield Call("transform_rows_", (rows, indices[:2], matrix))
    for dtype, tile in product(FLOATS, QUERY_TILES):
        rows = small_integers(dtype, SCORE_BLOCK + 1, SCORE_DEPTH + 1)
        queries = small_integers(torch.float32, tile - 1, SCORE_DEPTH + 1)
        results = torch.zeros(2, tile - 1, SCORE_BLOCK), torch.zeros(2, tile - 1)
        yield Call("score_rows", (rows, queries, *results))


def server_calls() -> Iterator[Call]:
    """The samples that a server needs. None of them meets a barrier between cores."""
    return (call for call in sample_calls() if call.operator not in LIBRARY_ONLY)


def small_integers(dtype: torch.dtype, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-4, 5, shape, generator=generator).to(dtype)


def _row_calls(dtype: torch.dtype, width: int, index_type: torch.dtype) -> Iterator[Call]:
    # With fewer rows than column blocks, the cores would split the columns into narrower tiles.
    count = max(3, width // COLUMN_BLOCK + 1)
    distinct = torch.arange(count, dtype=index_type).flip(0) + (_HEIGHT - count)
    repeated = distinct.clamp(max=_HEIGHT - 2)
    table, values = small_integers(dtype, _HEIGHT, width), small_integers(dtype, count, width)

    yield Call("gather_rows", (table, repeated, values))
    yield Call("scatter_rows_", (table, repeated, values))
    yield Call("scatter_rows_", (table, distinct, values), {"unique": True})
    if dtype.itemsize == 2:
        yield Call("index_add_", (table, distinct, values), {"unique": True})
    else:
        yield Call("index_add_", (table, repeated, values), {"alpha": 3})
    reductions = [r for r in get_args(Reduction) if dtype in FLOATS or r != "mean"]
    for updates in (values, values.float()) if dtype.itemsize == 2 else (values,):
        arguments = (table, repeated, updates)
        yield Call("index_add_", arguments, {"alpha": -2, "deterministic": True})
        # All reductions are one kernel, so each tile takes its turn at another.
        reduce = reductions[_WIDTHS.index(width) % len(reductions)]
        yield Call("index_reduce_", arguments, {"reduce": reduce})
    if dtype in FLOATS:
        overflowed = table.clone()
        overflowed[_HEIGHT - 2, -1] = torch.inf
        yield Call("count_nonfinite_rows", (overflowed, repeated))
        yield Call("pool_rows", (table, repeated, torch.arange(count + 1) & -2, values.float()))
        # All optimizers are one kernel, and only this one is exact.
        rule = Rule("sgd", lr=0.5, weight_decay=0.25)
        yield Call("apply_gradients_", (table, None, repeated, values), {"rule": rule})
        if dtype.itemsize == 2:  # a power of two keeps the step exact, and this one needs rounding
            rule = Rule("sgd", lr=2**-12, rounding="stochastic", seed=width)
            counts = torch.zeros(_HEIGHT, 1)
            yield Call("apply_gradients_", (table, counts, repeated, values), {"rule": rule})


def _element_calls(dtype: torch.dtype, index_type: torch.dtype) -> Iterator[Call]:
    indices = torch.tensor([5, 1, 2, 5], dtype=index_type)
    target, values = small_integers(dtype, 6), small_integers(dtype, 4)
    yield Call("scatter_elements_", (target, indices, values), {"index_base": 1})
    yield Call("add_elements_", (target, indices, values), {"index_base": 1, "alpha": 2})
    yield Call("masked_scatter_", (target, torch.arange(6) % 3 > 0, values))
    source = small_integers(dtype, 1, 6, 2)
    yield Call("gather_elements", (source, indices.view(1, 2, 2), values.view(1, 2, 2)))
