"""A row's gradient: the sum of its updates' in batch order, from +0, as `pool_rows` sums a bag."""

from typing import TypeAlias

from embedserve_kernels.cpu.formats import FLOAT32, Format
from embedserve_kernels.cpu.intrinsics import opaque, prefetch, read_element
from embedserve_kernels.cpu.jit import inline
from embedserve_kernels.cpu.plan import END
from embedserve_kernels.cpu.simd import load, load_one, size_of, splat, store

LANES = 16

# Their address; bytes per element; the addresses of int64 sources and of float32 scales, or 0.
Gradients: TypeAlias = tuple[int, int, int, int]


@inline
def gradient_at(gradients: Gradients, position: int, row_bytes: int) -> int:
    """The address of the gradient that the update at `position` takes."""
    address, _, sources, _ = gradients
    source: int = read_element(sources, position, 8) if sources else position
    return address + source * row_bytes


@inline
def sum_gradients(
    form: Format, gradients: Gradients, width: int, position: int, links: int, coming: int, out: int
) -> None:
    """Write the float32 sum of the update at `position`, and those linked to it, to `out`.

    `links` is 0 if there are none. The gradient of the update at `coming` is prefetched.
    """
    scales, row_bytes, is_first = gradients[3], width * size_of(form), True
    while position != END:
        following = read_element(links, position, 8) if links else END
        coming = coming if is_first else max(position, following)
        row = gradient_at(gradients, position, row_bytes)
        soon = gradient_at(gradients, coming, row_bytes)
        scale, column = scales + 4 * position if scales else 0, 0
        while column + LANES <= width:
            prefetch(soon + column * size_of(form))
            _add_columns(form, out, row, scale, is_first, column, LANES)
            column = opaque(column + LANES)
        while column < width:
            _add_columns(form, out, row, scale, is_first, column, 1)
            column = opaque(column + 1)
        position, is_first = following, False


@inline
def _add_columns(
    form: Format, out: int, row: int, scale: int, is_first: bool, column: int, lanes: int
) -> None:
    gradient = load(form, row + column * size_of(form), lanes)
    if scale:
        gradient = load_one(FLOAT32, scale, lanes) * gradient
    total = splat(FLOAT32, 0.0, lanes) if is_first else load(FLOAT32, out + 4 * column, lanes)
    store(FLOAT32, out + 4 * column, total + gradient)
