"""Files of named arrays: finds the keys, rows and state among them, and spools them for writing."""

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import repeat
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import numpy as np

from embedserve import InvalidArgument, TableDefinition
from embedserve.core.dtypes import Array, DType
from embedserve.formats.names import key_name, listed, named
from embedserve.formats.source import (
    Chunk,
    Pages,
    Reading,
    Source,
    Target,
    rows_per_chunk,
    table_dtype,
)


class Tensor(NamedTuple):
    """An array that is still in its file. `blocks(n)` reads it n rows at a time."""

    shape: tuple[int, ...]
    element: str
    blocks: Callable[[int], Iterator[Any]]


class Spooled(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    file: IO[bytes]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def tensor_source(
    tensors: Mapping[str, Tensor], reading: Reading, definition: TableDefinition | None = None
) -> Source:
    rows_name = _rows_name(tensors, reading)
    rows = tensors[rows_name]
    count, dim = rows.shape
    keys = _keys(tensors, count, reading)
    state = tensors.get("state") if rows_name == "rows" and not reading.no_state else None
    if state and (len(state.shape) != 2 or state.shape[0] != count):
        raise InvalidArgument(f"'state' has shape {state.shape}; expected {count} rows")
    if state and not state.element.startswith(("float", "bfloat", "int", "uint")):
        raise InvalidArgument(f"'state' must be numbers; got {state.element}")
    state_dim = state.shape[1] if state else 0

    def chunks(_dtype: str) -> Iterator[Chunk]:
        step = rows_per_chunk(dim + state_dim)
        blocks = [each.blocks(step) if each else repeat(None) for each in (keys, rows, state)]
        for start in range(0, count, step):
            some_keys, some_rows, some_state = map(next, blocks)
            yield Chunk(some_keys, some_rows, some_state, min(1, (start + step) / count))

    return Source(dim, table_dtype(rows.element), state_dim, chunks, definition)


def mapped_blocks(
    file: Path | IO[bytes],
    offset: int,
    shape: tuple[int, ...],
    dtype: DType,
    order: Literal["C", "F"],
    step: int,
) -> Iterator[Array]:
    """Each block has a mapping of its own, so that what has been read does not stay resident."""
    for start in range(0, shape[0], step):
        mapping = np.memmap(file, dtype, "r", offset, shape, order)
        yield np.array(mapping[start : start + step], order="C")


@contextmanager
def spooled(target: Target, pages: Pages) -> Iterator[dict[str, Spooled]]:
    """Each array whole in a nameless file, for formats that need its length before its bytes."""
    empty = target.empty_page
    with ExitStack() as stack:
        # Beside the target, because /tmp may be memory.
        files = [stack.enter_context(tempfile.TemporaryFile(dir=target.path.parent)) for _ in empty]
        count = 0
        for page in pages:
            count += len(page[0])
            for file, array in zip(files, page, strict=True):
                file.write(array.tobytes())
        for file in files:
            file.seek(0)
        yield {
            name: Spooled((count, *array.shape[1:]), array.dtype, file)
            for (name, array), file in zip(empty.items(), files, strict=True)
        }


def _rows_name(tensors: Mapping[str, Tensor], reading: Reading) -> str:
    matrices = [name for name, tensor in tensors.items() if len(tensor.shape) == 2]
    if reading.rows is not None:
        if named(reading.rows, matrices + sorted(tensors.keys() - matrices)) not in matrices:
            shape = tensors[reading.rows].shape
            raise InvalidArgument(f"{reading.rows!r} has shape {shape}; expected (rows, dim)")
        return reading.rows
    if "rows" in matrices or len(matrices) == 1:
        return "rows" if "rows" in matrices else matrices[0]
    if matrices:
        raise InvalidArgument(f"the rows could be {listed(matrices)}; choose with --rows")
    shapes = listed(f"{name} {tensor.shape}" for name, tensor in tensors.items())
    raise InvalidArgument(f"no array has the shape (rows, dim); there are {shapes}")


def _keys(tensors: Mapping[str, Tensor], count: int, reading: Reading) -> Tensor | None:
    fitting = [name for name, tensor in tensors.items() if tensor.shape == (count,)]
    if reading.keys is not None:
        fitting = [name for name in fitting if name == reading.keys]
    # Keys of the wrong shape are a fault, not a reason to number the rows.
    name = (key_name(fitting, reading) if fitting else None) or key_name(list(tensors), reading)
    if name is None:
        likely = [name for name in fitting if "float" not in tensors[name].element]
        if likely and not reading.no_keys:
            raise InvalidArgument(f"the keys could be {listed(likely)}; give --keys or --no-keys")
        return None
    keys = tensors[name]
    if name not in fitting:
        raise InvalidArgument(
            f"the keys, {name!r}, have shape {keys.shape}; expected ({count},), or --no-keys"
        )
    if not keys.element.startswith(("int", "uint")):
        raise InvalidArgument(f"the keys, {name!r}, must be integers; got {keys.element}")
    return keys
