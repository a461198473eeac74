"""A record's payload: JSON, then the bytes of the arrays that it mentions, in order.

Only arrays and the dataclasses named to `stored` can be decoded. Their tags and their fields'
names are part of the format. A new field needs a default, which older files will get, so no
default may change.
"""

import json
import math
import struct
from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar

import numpy as np

from embedserve.core.bags import Bags
from embedserve.core.catalog import Catalog
from embedserve.core.definition import Kept, Projection, TableDefinition
from embedserve.core.dtypes import DTYPES
from embedserve.core.initializers import Normal, Uniform
from embedserve.core.optimizers import SGD, Adagrad, Adam, RowwiseAdagrad
from embedserve.engine.storage.disk import Bytes

T = TypeVar("T")

ALIGNMENT = 8
_TAG = "$"
_TEXT_LENGTH = struct.Struct("<Q")
_DTYPES = DTYPES | {name: np.dtype(name) for name in ("int64", "uint8")}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_classes: dict[str, type] = {}
_tags: dict[type, str] = {}
_field_names: dict[type, list[str]] = {}


class UnknownContent(Exception):
    """The payload is intact, but holds something that this version has no name for."""


def stored(tag: str) -> Callable[[type[T]], type[T]]:
    """Let a dataclass into files, under a tag that never changes. Sequences come back as tuples."""

    def register(cls: type[T]) -> type[T]:
        _classes[tag], _tags[cls] = cls, tag
        _field_names[cls] = [field.name for field in fields(cls)]  # type: ignore[arg-type]
        return cls

    return register


stored("Catalog")(Catalog)
stored("TableDefinition")(TableDefinition)
stored("Projection")(Projection)
stored("Kept")(Kept)
stored("Normal")(Normal)
stored("Uniform")(Uniform)
stored("Bags")(Bags)
stored("SGD")(SGD)
stored("Adagrad")(Adagrad)
stored("RowwiseAdagrad")(RowwiseAdagrad)
stored("Adam")(Adam)


def encode(value: object) -> tuple[list[Bytes], int]:
    """The payload's buffers, which share the arrays' memory, and their total size."""
    buffers: list[Bytes] = [b""]
    size_bytes = 0

    def describe(item: Any) -> dict[str, Any]:
        nonlocal size_bytes
        if not isinstance(item, np.ndarray):
            if (kind := type(item)) is TableDefinition:
                return {_TAG: _tags[kind], **item.non_defaults}
            return {_TAG: _tags[kind]} | {f: getattr(item, f) for f in _field_names[kind]}
        padding = -item.nbytes % ALIGNMENT
        buffers.append(np.ascontiguousarray(item))
        if padding:
            buffers.append(bytes(padding))
        size_bytes += item.nbytes + padding
        return {_TAG: _DTYPE_NAMES[item.dtype], "shape": item.shape}

    text = json.dumps(value, default=describe, separators=(",", ":"), check_circular=False).encode()
    text += b" " * (-len(text) % ALIGNMENT)
    buffers[0] = _TEXT_LENGTH.pack(len(text)) + text
    return buffers, len(buffers[0]) + size_bytes


def decode(payload: bytes) -> Any:
    """The value, whose arrays are read-only views of `payload`."""
    if len(payload) < _TEXT_LENGTH.size:
        raise UnknownContent("an empty record")
    offset = text_end = _TEXT_LENGTH.size + _TEXT_LENGTH.unpack_from(payload)[0]

    def build(described: dict[str, Any]) -> Any:
        nonlocal offset
        tag = described.pop(_TAG, None)
        if tag is None:
            return described
        if tag not in _DTYPES:
            return _classes[tag](
                **{f: tuple(v) if type(v) is list else v for f, v in described.items()}
            )
        shape = described["shape"]
        array = np.frombuffer(payload, _DTYPES[tag], math.prod(shape), offset).reshape(shape)
        offset += array.nbytes + -array.nbytes % ALIGNMENT
        return array

    try:
        return json.loads(payload[_TEXT_LENGTH.size : text_end].decode(), object_hook=build)
    except (KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise UnknownContent(repr(error)) from None
