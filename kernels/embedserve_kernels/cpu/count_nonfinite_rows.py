"""Finding rows that have overflowed."""

from torch import Tensor

from embedserve_kernels.cpu.formats import FORMATS, Format
from embedserve_kernels.cpu.indices import Indices, index_at, indices_of
from embedserve_kernels.cpu.jit import kernel
from embedserve_kernels.cpu.simd import load, overflows, size_of


def count_nonfinite_rows(source: Tensor, indices: Tensor) -> int:
    return _count(FORMATS[source.dtype], source.data_ptr(), source.shape[1], indices_of(indices))


@kernel
def _count(form: Format, table: int, width: int, indices: Indices) -> int:
    size, count = size_of(form), 0
    for position in range(indices[2]):
        row = table + index_at(indices, position) * width * size
        found = False
        for column in range(0, width - 7, 8):
            found |= overflows(form, load(form, row + column * size, 8))
        for column in range(width - width % 8, width):
            found |= overflows(form, load(form, row + column * size, 1))
        count += found
    return count
