"""NumPy's .npy: a plain matrix, or records with the fields `keys`, `rows` and perhaps `state`."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
from numpy.lib import format as npy

from embedserve import InvalidArgument
from embedserve.core.dtypes import BFLOAT16, Array, DType
from embedserve.formats.source import Pages, Reading, Source, Target
from embedserve.formats.tensors import Tensor, mapped_blocks, tensor_source

Opener: TypeAlias = Callable[[], AbstractContextManager[IO[bytes]]]

# The format has no name for bfloat16, so NumPy saves it as two opaque bytes.
_OPAQUE = np.dtype("V2")
_PICKLED = (
    "pickled Python objects, which are never loaded; "
    "save text ids as ids.astype(str), and vectors as numpy.stack(vectors)"
)


def read(path: Path, reading: Reading) -> Source:
    with path.open("rb") as file:
        tensors = tensors_in(file, lambda: path.open("rb"), "rows")
    # Records of scalars, as pandas' `to_records` makes them, have a field for each element.
    is_table = len(tensors) > 1 and all(len(each.shape) == 1 for each in tensors.values())
    return tensor_source(tensors, reading, is_table=is_table)


def write(target: Target, pages: Pages) -> None:
    empty = target.empty_page
    record = np.dtype([(name, _saved(a.dtype), a.shape[1:]) for name, a in empty.items()])
    write_header(target.file, (0,), record)
    count = 0
    for page in pages:
        records = np.empty(len(page[0]), record)
        for name, array in zip(empty, page, strict=True):
            records[name] = array.view(_saved(array.dtype))
        target.file.write(records.tobytes())
        count += len(records)
    target.file.seek(0)
    write_header(target.file, (count,), record)  # NumPy pads a header so that this length can grow


def write_header(file: IO[bytes], shape: tuple[int, ...], dtype: DType) -> None:
    header = {"descr": npy.dtype_to_descr(_saved(dtype)), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(file, header)


def tensors_in(start: IO[bytes], opener: Opener, name: str) -> dict[str, Tensor]:
    """The array under `name`, or each field of its records. `opener` gives `start` anew."""
    is_first_version = npy.read_magic(start) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, by_column, dtype = read_header(start)
    offset = start.tell()
    if dtype.hasobject and (dtype.names is not None or name == "rows"):
        raise InvalidArgument(f"it holds {_PICKLED}")
    if any(size < 0 for size in shape):  # it would pass for an array without rows
        raise InvalidArgument(f"{name!r} has the impossible shape {shape}")

    def blocks(field: str | None, step: int) -> Iterator[Array]:
        if dtype.hasobject:
            raise InvalidArgument(f"{name!r} holds {_PICKLED}")
        with opener() as file:
            file.read(offset)  # from Python 3.12 on, a seek turns off an archive's checksum
            for block in (_by_column if by_column else _by_row)(file, shape, dtype, step):
                array = block if field is None else block[field]
                if array.dtype == _OPAQUE:
                    yield array.view(BFLOAT16)
                else:
                    yield array.astype(array.dtype.newbyteorder("="), copy=False)
            if file.read(1) or file.tell() > offset + math.prod(shape) * dtype.itemsize:
                raise InvalidArgument(
                    f"more bytes follow {name!r}, as when several arrays are saved into one file; "
                    "save each to a file of its own"
                )

    if dtype.names is None:
        shape = shape or ((1,) if dtype.hasobject else ())  # a pickled dict may hold the ids
        return {name: Tensor(shape, _element(dtype), partial(blocks, None))}
    return {
        field: Tensor(
            shape + dtype[field].shape, _element(dtype[field].base), partial(blocks, field)
        )
        for field in dtype.names
    }


def _by_row(file: IO[bytes], shape: tuple[int, ...], dtype: DType, step: int) -> Iterator[Array]:
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    for start in range(0, shape[0], step):
        wanted = min(step, shape[0] - start) * row_bytes
        if len(data := file.read(wanted)) < wanted:
            found = start + len(data) // row_bytes
            raise InvalidArgument(f"the file is cut short: it has {found:,} of {shape[0]:,} rows")
        yield np.frombuffer(data, dtype).reshape(-1, *shape[1:])


def _by_column(file: IO[bytes], shape: tuple[int, ...], dtype: DType, step: int) -> Iterator[Array]:
    """Fortran order takes random access, which the member of an archive does not give."""
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        copy.flush()
        yield from mapped_blocks(copy, 0, shape, dtype, "F", step)


def _saved(dtype: DType) -> DType:
    return _OPAQUE if dtype == BFLOAT16 else dtype


def _element(dtype: DType) -> str:
    if dtype.hasobject:
        return _PICKLED
    return "text" if dtype.kind in "SU" else (BFLOAT16 if dtype == _OPAQUE else dtype).name
