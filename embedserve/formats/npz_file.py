"""NumPy's .npz: a zip archive of .npy files, compressed or not."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO
from zipfile import ZipFile

from embedserve.core.limits import MIB
from embedserve.formats.metadata import METADATA_KEY, decode_definition, encode_definition
from embedserve.formats.npy_file import tensors_in, write_header
from embedserve.formats.source import Pages, Reading, Source, Target
from embedserve.formats.tensors import Tensor, spooled, tensor_source


def read(path: Path, reading: Reading) -> Source:
    tensors: dict[str, Tensor] = {}
    definition = None
    with ZipFile(path) as archive:
        for member in archive.namelist():
            with archive.open(member) as file:
                if member == METADATA_KEY:
                    definition = decode_definition(file.read(MIB))
                elif member.endswith(".npy"):
                    name = member.removesuffix(".npy")
                    tensors |= tensors_in(file, partial(_opened, path, member), name)
    return tensor_source(tensors, reading, definition)


def write(target: Target, pages: Pages) -> None:
    with spooled(target, pages) as arrays, ZipFile(target.file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_header(member, array.shape, array.dtype)
                shutil.copyfileobj(array.file, member)
        archive.writestr(METADATA_KEY, encode_definition(target.definition))


@contextmanager
def _opened(path: Path, member: str) -> Iterator[IO[bytes]]:
    with ZipFile(path) as archive, archive.open(member) as file:
        yield file
