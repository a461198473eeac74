"""What `torch.save` wrote: a state dict, a checkpoint with one inside, or a lone tensor."""

import pickle
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from zipfile import is_zipfile

import torch

from embedserve import InvalidArgument
from embedserve.formats.source import Reading, Source
from embedserve.formats.tensors import Tensor, tensor_source


def read(path: Path, reading: Reading) -> Source:
    try:
        # Only the zip format, torch's default since 1.6, can be mapped.
        with warnings.catch_warnings(action="ignore"):
            saved = torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
    except pickle.UnpicklingError:
        raise InvalidArgument(
            "this is no torch file of tensors and plain values alone, and nothing else is ever "
            "unpickled; save model.state_dict() instead of the model"
        ) from None
    return tensor_source(dict(_tensors(saved, ())), reading)


def _tensors(saved: object, path: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(saved, torch.Tensor):
        element = saved.dtype if saved.layout == torch.strided else saved.layout
        name = str(element).removeprefix("torch.")
        yield ".".join(path) or "rows", Tensor(tuple(saved.shape), name, partial(_blocks, saved))
    elif isinstance(saved, Mapping | list | tuple):
        for key, value in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
            yield from _tensors(value, (*path, str(key)))


def _blocks(tensor: torch.Tensor, step: int) -> Iterator[torch.Tensor]:
    return (tensor[start : start + step] for start in range(0, len(tensor), step))
