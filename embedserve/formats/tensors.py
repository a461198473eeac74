"""Files of named arrays: lists them as fields, reads them in blocks, and spools them to write."""

import math
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import numpy as np

from embedserve import InvalidArgument, TableDefinition
from embedserve.core.dtypes import Array, DType
from embedserve.formats.source import (
    Block,
    Field,
    Pages,
    Reading,
    Source,
    Target,
    kind_of,
    rows_per_block,
)

_COLUMN = re.compile(r"column ([1-9]\d*)")
_RAW_IDS, _SLOTS = "_mch_sorted_raw_ids", "_mch_remapped_ids_mapping"
_FREE_SLOT = 2**63 - 1


class Tensor(NamedTuple):
    """An array that is still in its file. `blocks(n)` reads it n rows at a time."""

    shape: tuple[int, ...]
    element: str
    blocks: Callable[[int], Iterator[Any]]
    keys: str | None = None  # the tensor of its ids, where the file says so


class Spooled(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    file: IO[bytes]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def tensor_source(
    tensors: Mapping[str, Tensor],
    reading: Reading,
    definition: TableDefinition | None = None,
    *,
    is_table: bool = False,
) -> Source:
    """`is_table` says that the tensors are the fields of one array of records."""
    tensors = {name: tensor for name, tensor in tensors.items() if tensor.shape}
    notes: list[str] = []
    if not reading.no_keys:
        tensors = _with_managed_collisions(tensors, reading, notes)
    if reading.keys not in tensors and (column := _COLUMN.fullmatch(reading.keys or "")):
        tensors = _with_column_apart(tensors, int(column[1]), reading.rows)
    fields = [
        Field(
            name,
            kind_of(t.element),
            t.element,
            t.shape[1:],
            None if is_table else t.shape[0],
            keys=t.keys,
        )
        for name, t in tensors.items()
    ]

    def blocks(wanted: list[int]) -> Iterator[Block]:
        step = rows_per_block(fields[i] for i in wanted)
        chosen = [tensors[fields[i].name] for i in wanted]
        read = 0
        for columns in zip(*(tensor.blocks(step) for tensor in chosen), strict=True):
            read += len(columns[0])
            yield Block(list(columns), read / chosen[0].shape[0])

    return Source(fields, blocks, is_table, definition=definition, notes=notes)


def in_memory(values: Array) -> Tensor:
    def blocks(step: int) -> Iterator[Array]:
        return (values[start : start + step] for start in range(0, len(values), step))

    return Tensor(values.shape, "text" if values.dtype == object else values.dtype.name, blocks)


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
    """Write each array to a temporary file, for formats that put its length before its bytes."""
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


def _with_column_apart(
    tensors: dict[str, Tensor], number: int, rows: str | None
) -> dict[str, Tensor]:
    """Undoes `numpy.column_stack([ids, vectors])`. Columns are counted from 1."""
    names = [
        name for name, each in tensors.items() if len(each.shape) == 2 and rows in (None, name)
    ]
    if len(names) != 1 or number > tensors[names[0]].shape[1]:
        return tensors
    (count, dim), element, blocks, _ = tensors[names[0]]
    return tensors | {
        f"column {number}": Tensor(
            (count,), element, lambda n: (b[:, number - 1] for b in blocks(n))
        ),
        names[0]: Tensor(
            (count, dim - 1), element, lambda n: (np.delete(b, number - 1, 1) for b in blocks(n))
        ),
    }


def _with_managed_collisions(
    tensors: dict[str, Tensor], reading: Reading, notes: list[str]
) -> dict[str, Tensor]:
    """TorchRec keeps the row of id `raw_ids[i]` at `weight[slots[i]]`. This pairs them up."""
    tensors = dict(tensors)
    for name in [name for name in tensors if name.endswith("_hash_zch_identities")]:
        if reading.rows is None or reading.rows in _weights_of(name, tensors):
            raise InvalidArgument(
                f"TorchRec maps ids to rows through {name!r}, which import cannot follow; "
                "save each id beside its row, or give --rows and --no-keys to key the rows by slot"
            )
    for name in [name for name in tensors if name.endswith(_RAW_IDS)]:
        slots_name = name.removesuffix(_RAW_IDS) + _SLOTS
        weights = _weights_of(name, tensors)
        if reading.rows is not None:
            weights = [each for each in weights if each == reading.rows]
        if not weights:
            continue
        if slots_name not in tensors or reading.keys not in (None, name):
            raise InvalidArgument(
                f"TorchRec's ids are in {name!r}, and need {slots_name!r} to find their rows; "
                "save the whole state dict, and give no --keys"
            )
        ids, slots = (
            np.asarray(next(tensors[n].blocks(tensors[n].shape[0]))) for n in (name, slots_name)
        )
        if not np.array_equal(np.sort(slots), np.arange(len(ids))):
            raise InvalidArgument(f"{slots_name!r} is that of one rank; save the unsharded model")
        by_slot = ids[np.argsort(slots)]
        is_used = by_slot != _FREE_SLOT
        for weight in weights:
            tensors[weight] = _rows_where(tensors[weight], is_used)._replace(keys=name)
        tensors[name] = _rows_where(in_memory(by_slot), is_used)
        del tensors[slots_name]
        notes.append(
            f"ids find their rows through {slots_name!r}; free slots left out: {(~is_used).sum():,}"
        )
    return tensors


def _weights_of(buffer: str, tensors: dict[str, Tensor]) -> list[str]:
    """The matrices that a buffer of a managed collision module may be about."""
    count = tensors[buffer].shape[0]
    fitting = [n for n, t in tensors.items() if len(t.shape) == 2 and t.shape[0] == count]
    module, found, rest = buffer.partition("_managed_collision_collection.")
    if not found:
        return [name for name in fitting if name != buffer]
    table = rest.split(".")[-2]
    return [n for n in fitting if n.startswith(module) and n.endswith(f".{table}.weight")]


def _rows_where(tensor: Tensor, mask: Array) -> Tensor:
    def blocks(step: int) -> Iterator[Any]:
        for start, block in zip(range(0, len(mask), step), tensor.blocks(step), strict=True):
            if (kept := mask[start : start + step]).any():
                yield block[kept]

    return Tensor((int(mask.sum()), *tensor.shape[1:]), tensor.element, blocks)
