import os
from contextlib import closing
from dataclasses import asdict, is_dataclass
from typing import get_args, get_type_hints

import numpy as np
import pytest

from embedserve.core.catalog import Catalog
from embedserve.core.definition import TableDefinition
from embedserve.core.dtypes import DTYPES
from embedserve.engine.storage import encoding
from embedserve.engine.storage.disk import REAL_DISK
from embedserve.engine.storage.records import RecordReader, RecordWriter


def dataclasses_in(annotation, outer=()):
    if annotation in outer:
        return set()
    own = [annotation] if is_dataclass(annotation) else []
    parts = get_type_hints(annotation).values() if own else get_args(annotation)
    return {*own, *(found for part in parts for found in dataclasses_in(part, (*outer, *own)))}


def test_whatever_a_catalog_can_hold_can_be_stored():
    assert dataclasses_in(Catalog) <= encoding._field_names.keys()


def test_a_field_that_an_older_file_lacks_gets_its_default():
    text = b'{"$":"Catalog","version":3}'.ljust(32)
    assert encoding.decode(len(text).to_bytes(8, "little") + text) == Catalog(3)


def test_a_definition_is_stored_without_its_defaults_which_never_change():
    table = TableDefinition("t", 2, padding_key=0)
    (payload,), _ = encoding.encode(table)
    assert payload[8:].strip() == b'{"$":"TableDefinition","name":"t","dim":2,"padding_key":0}'
    decoded = asdict(encoding.decode(payload))
    zeros = ("id", "version", "restored_version", "adopted_id", "state_epoch", "published_version")
    assert {name: value for name, value in decoded.items() if value is not None} == {
        **{"name": "t", "dim": 2, "padding_key": 0, "dtype": "float32", "deterministic": False},
        **{"projections": (), "former_ids": (), "model": ""},
        **dict.fromkeys(zeros, 0),
    }


@pytest.mark.parametrize("at_most_bytes", [None, 1, 13])
def test_arrays_of_every_kind_survive_short_writes(tmp_path, monkeypatch, at_most_bytes):
    """There are more of them than one system call takes, too."""
    real = os.pwritev

    def short_write(fd, buffers, offset):
        first = next(data for buffer in buffers if (data := np.asarray(buffer).tobytes()))
        return real(fd, [first[:at_most_bytes]], offset)

    if at_most_bytes:
        monkeypatch.setattr(os, "pwritev", short_write)
    grid = np.arange(15).reshape(5, 3)
    kinds = [grid.astype(dtype) for dtype in DTYPES.values()] + [grid[::2, 1], grid.T, grid[:0]]
    arrays = kinds * (1 if at_most_bytes else 200)
    with closing(RecordWriter(REAL_DISK, tmp_path / "file", b"IMAG")) as writer:
        writer.append(arrays, 1)
    with closing(RecordReader(REAL_DISK, tmp_path / "file", b"IMAG")) as reader:
        (decoded,) = reader.values()
    for found, expected in zip(decoded, arrays, strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
        assert found.ctypes.data % encoding.ALIGNMENT == 0
