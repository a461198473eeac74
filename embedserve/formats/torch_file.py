"""What `torch.save` wrote: a state dict, a checkpoint with one inside, or a lone tensor."""

import pickle
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import ZipFile, is_zipfile

import numpy as np
import torch
from torch.torch_version import TorchVersion

from embedserve import InvalidArgument
from embedserve.core.dtypes import BFLOAT16, Array
from embedserve.core.limits import MIB
from embedserve.formats.names import is_id_name
from embedserve.formats.source import Reading, Source
from embedserve.formats.tensors import Tensor, in_memory, tensor_source

_SAFE_FROM = "2.10"  # before it, a crafted file can get past `weights_only` (CVE-2026-24747)
_MAPPED_BYTES = 32 * MIB
_NO_ORDER = "a set, which has no order; save a list, in the order of the rows"
# Names that say which way a dict maps, as `item2idx` and `row_to_item` do.
_TO_ROW = re.compile(r"(2|_to_)(idx|index|row)$")
_FROM_ROW = re.compile(r"\b(idx|index|row)(2|_to_)")

# By the start of the name of the first class or function that torch refused to unpickle.
_REMEDIES = {
    "torch_npu": "its tensors were saved on an NPU; there, save "
    "{name: tensor.cpu() for name, tensor in model.state_dict().items()}",
    "torch.distributed": "its tensors are one rank's shards; save the model with "
    "torch.distributed.checkpoint, and import that folder",
    "numpy": "save NumPy's arrays as torch.from_numpy(array), and text ids as a list",
    "torch.nn": "save model.state_dict() instead of the model",
    "": "save the tensors alone: model.state_dict(), or that entry of a checkpoint",
}


def read(path: Path, reading: Reading) -> Source:
    if TorchVersion(torch.__version__) < _SAFE_FROM and not reading.trust_file:
        raise InvalidArgument(
            f"torch {torch.__version__} can run code that is hidden in a file (CVE-2026-24747); "
            f"install torch {_SAFE_FROM} or later, or give --trust-file if you know who wrote it"
        )
    saved = _load(path)
    if reading.rows in (None, "values") and _is_vectors_by_id(saved):
        return tensor_source(_stacked(saved), reading)
    tensors = {}
    for name, value in _entries(saved, ()):
        if isinstance(value, torch.Tensor):
            tensors[name] = Tensor(
                tuple(value.shape), _element(value), partial(_blocks, path, name)
            )
        else:
            tensors[name] = value if isinstance(value, Tensor) else in_memory(value)
    return tensor_source(tensors, reading)


def _load(path: Path) -> Any:
    try:
        # Only the zip format, torch's default since 1.6, can be mapped.
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise InvalidArgument(_cause(str(error))) from None


def _cause(message: str) -> str:
    if refused := re.search(r"GLOBAL (\S+)", message):
        remedy = next(text for start, text in _REMEDIES.items() if refused[1].startswith(start))
        return f"it holds a pickled {refused[1]}, which is never loaded; {remedy}"
    if "Unsupported operand 149" in message:  # the opcode FRAME
        return (
            "it was pickled with protocol 4 or 5, as RecBole's checkpoints are, which torch cannot "
            f"load safely; with torch.save's default protocol, {_REMEDIES['']}"
        )
    return "this is no file that torch.save wrote; if it is of another kind, give --format"


def _entries(saved: object, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Each tensor, and as an array each list or dict that may hold ids."""
    name = ".".join(path)
    if isinstance(saved, torch.Tensor):
        yield name or "rows", saved
    elif isinstance(saved, list | tuple) and _are_ids(saved):
        yield name, _ids(saved)
    elif isinstance(saved, Mapping) and _are_ids(saved.keys()) and _are_ids(saved.values()):
        yield from _ids_of_mapping(name, saved)
    elif is_id_name(name) and isinstance(saved, set | frozenset):
        yield name, Tensor((len(saved),), _NO_ORDER, lambda _: iter(()))
    elif isinstance(saved, Mapping | list | tuple):
        if is_id_name(name) and not isinstance(saved, Mapping) and (ids := _flattened(saved)):
            yield name, _ids(ids)
        for key, value in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
            yield from _entries(value, (*path, str(key)))


def _ids_of_mapping(name: str, saved: Mapping[Any, Any]) -> Iterator[tuple[str, Array]]:
    """In the order of the rows. If ids are row numbers too, it may map either to the other."""
    rows, readings = set(range(len(saved))), {}
    if set(saved.values()) == rows:
        readings["id_to_row"] = sorted(saved, key=saved.__getitem__)
    if saved.keys() == rows:
        readings["row_to_id"] = [saved[row] for row in range(len(saved))]
    if len(readings) == 2:
        to_row, from_row = (bool(each.search(name)) for each in (_TO_ROW, _FROM_ROW))
        if to_row == from_row and readings["id_to_row"] != readings["row_to_id"]:
            yield from ((f"{way}.{name}", _ids(ids)) for way, ids in readings.items())
            return
        del readings["id_to_row" if from_row else "row_to_id"]
    # Pairs are of the wrong shape, and so never taken for keys.
    yield name, _ids(next(iter(readings.values()), list(saved.items())))


def _flattened(saved: Sequence[Any]) -> list[Any]:
    """The ids in a list that a loop has extended by batches, or nothing if it holds more."""
    ids = []
    for each in saved:
        if isinstance(each, torch.Tensor) and each.dim() <= 1 and not each.is_floating_point():
            ids += each.reshape(-1).tolist()
        elif isinstance(each, int | float | str | None):
            ids.append(each)
        else:
            return []
    return ids


def _are_ids(values: Any) -> bool:
    return len(values) > 0 and all(type(value) in (int, str) for value in values)


def _ids(values: Any) -> Array:
    """As text, which holds any integer exactly."""
    return np.frompyfunc(str, 1, 1)(np.array(values, object))  # type: ignore[no-any-return]


def _is_vectors_by_id(saved: object) -> bool:
    if not isinstance(saved, Mapping) or not _are_ids(saved.keys()):
        return False
    if not all(isinstance(each, torch.Tensor) for each in saved.values()):
        return False
    (shape, dtype), *others = {(each.shape, each.dtype) for each in saved.values()}
    # A model gives one item's vector as a batch of one.
    is_vector = len(shape) == 1 or (shape[:-1] == (1,) and len(saved) > 1)
    return is_vector and dtype.is_floating_point and not others


def _stacked(saved: Mapping[Any, torch.Tensor]) -> dict[str, Tensor]:
    vectors = [each.flatten() for each in saved.values()]

    def blocks(step: int) -> Iterator[Array]:
        return (_copied(torch.stack(vectors[at : at + step])) for at in range(0, len(saved), step))

    rows = Tensor((len(saved), len(vectors[0])), _element(vectors[0]), blocks)
    return {"keys": in_memory(_ids(list(saved))), "values": rows}


def _element(tensor: torch.Tensor) -> str:
    name = str(tensor.dtype if tensor.layout == torch.strided else tensor.layout)
    return name.removeprefix("torch.") + ("; save its .dequantize()" if tensor.is_quantized else "")


def _blocks(path: Path, name: str, step: int) -> Iterator[Array]:
    """Pages that were read stay resident while they are mapped, so it maps the file anew."""
    limit = float("inf")
    if is_zipfile(path):
        with ZipFile(path) as archive:
            pickles = [each for each in archive.infolist() if each.filename.endswith(".pkl")]
        # Each load unpickles everything again, which must stay a small share of the time.
        limit = max(_MAPPED_BYTES, 100 * sum(each.file_size for each in pickles))
    start = 0
    while True:
        tensor, read_bytes = dict(_entries(_load(path), ()))[name], 0
        while read_bytes < limit:
            if start >= len(tensor):
                return
            block = _copied(tensor[start : start + step])
            start, read_bytes = start + step, read_bytes + block.nbytes
            yield block


def _copied(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:  # NumPy and torch share it only as 16 bits
        return _copied(tensor.detach().view(torch.int16)).view(BFLOAT16)
    return np.array(tensor.numpy(force=True), order="C")
