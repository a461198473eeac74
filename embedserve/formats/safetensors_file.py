"""safetensors. The library checks a file; it cannot write in pieces or read in flat memory."""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from embedserve.core.dtypes import BFLOAT16, DType
from embedserve.formats.metadata import METADATA_KEY, decode_definition, encode_definition
from embedserve.formats.source import Pages, Reading, Source, Target
from embedserve.formats.tensors import Tensor, mapped_blocks, spooled, tensor_source

_LENGTH_BYTES = 8
_DTYPES: dict[str, DType] = {"BF16": BFLOAT16} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in {"f": (2, 4, 8), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8)}.items()
    for size in sizes
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def read(path: Path, reading: Reading) -> Source:
    with safe_open(path, "numpy"), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        start = file.tell()
    metadata = header.pop("__metadata__", None) or {}
    tensors = {name: _tensor(path, start, entry) for name, entry in header.items()}
    return tensor_source(tensors, reading, decode_definition(metadata.get(METADATA_KEY)))


def write(target: Target, pages: Pages) -> None:
    with spooled(target, pages) as arrays:
        # Widest elements first, so that every tensor is aligned.
        names = sorted(arrays, key=lambda name: -arrays[name].dtype.itemsize)
        metadata = {METADATA_KEY: encode_definition(target.definition)}
        header: dict[str, Any] = {"__metadata__": metadata}
        end = 0
        for name in names:
            array = arrays[name]
            start, end = end, end + array.size_bytes
            code = _CODES[array.dtype]
            header[name] = {"dtype": code, "shape": array.shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % _LENGTH_BYTES)
        target.file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for name in names:
            shutil.copyfileobj(arrays[name].file, target.file)


def _tensor(path: Path, start: int, entry: dict[str, Any]) -> Tensor:
    shape, dtype = tuple(entry["shape"]), _DTYPES.get(entry["dtype"])
    if dtype is None:  # refused by this name if it is chosen
        return Tensor(shape, entry["dtype"], lambda _: iter(()))
    offset = start + entry["data_offsets"][0]
    return Tensor(shape, dtype.name, partial(mapped_blocks, path, offset, shape, dtype, "C"))
