"""Exports, read back by import and by each format's own library."""

import csv
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.torch
from gensim.models import KeyedVectors

from embedserve import Adam, Normal, RowwiseAdagrad
from embedserve.core.dtypes import DTYPES
from embedserve.formats import Reading, export_table, import_table
from tests.support.checks import refused

WITH_METADATA = ["safetensors", "parquet", "npz"]
SUFFIXES = [*WITH_METADATA, "npy", "csv"]
HALVES = ["float16", "bfloat16"]
EDGE_KEYS = [0, -1, 2**53 + 1, -(2**53) - 1, 2**63 - 1, -(2**63)]


def awkward_rows(dtype):
    """Every finite value of a half type; of the others, the extremes and random bits."""
    dtype = DTYPES[dtype]
    bits = np.arange(2**16, dtype=np.uint16)
    if dtype.itemsize == 4:
        bits = np.random.default_rng(0).integers(0, 2**32, 2**12, np.uint32)
        bits[:6] = [0, 1, 2**31, 2**31 - 1, 0x7F7FFFFF, 0xFF7FFFFF]
    values = bits.view(dtype)
    with np.errstate(invalid="ignore"):
        values = values[np.isfinite(values.astype(np.float32))]
    return np.resize(values, (len(values) // 7 + 1, 7))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_bit_comes_back(client, new_table, name, tmp_path, suffix, dtype):
    table, rows, path = new_table(7, dtype), awkward_rows(dtype), tmp_path / f"t.{suffix}"
    table.set([*EDGE_KEYS, *range(1, len(rows) - len(EDGE_KEYS) + 1)], rows)
    exported = export_table(table, path)
    assert (exported.rows, exported.size_bytes) == (len(rows), path.stat().st_size)
    imported = import_table(client, name, path, dtype=dtype if suffix == "csv" else None)
    assert exported.digest == imported.digest == table.digest() == client.table(name).digest()
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", [*SUFFIXES, "tsv.gz", "txt"])
def test_training_goes_on_from_exported_state(client, new_table, tmp_path, suffix):
    table, copy = (new_table(3, "bfloat16", optimizer=Adam(0.1)) for _ in range(2))
    gradients = np.random.default_rng(0).normal(size=(len(EDGE_KEYS), 3))
    table.apply_gradients(EDGE_KEYS, gradients)
    exported = export_table(table, tmp_path / f"t.{suffix}", state=True)
    imported = import_table(client, copy.name, exported.path, "replace")
    assert exported.digest == imported.digest == table.digest(state=True) != table.digest()
    for each in (table, copy):
        each.apply_gradients(EDGE_KEYS, gradients[::-1])
    assert copy.digest(state=True) == table.digest(state=True)


@pytest.mark.parametrize(
    ("suffix", "policy"),
    [
        *((suffix, {"ttl_s": 1e5, "max_rows": 99}) for suffix in WITH_METADATA),
        ("safetensors", {"deterministic": True}),
    ],
)
def test_create_makes_an_equal_table(client, new_table, name, tmp_path, suffix, policy):
    settings = {"initializer": Normal(std=0.1), "optimizer": RowwiseAdagrad(0.3), "min_count": 2}
    table = new_table(2, "bfloat16", key_limit=2**63 - 1, **settings, **policy)
    table.set([5], [[1, 2]])
    import_table(client, name, export_table(table, tmp_path / f"t.{suffix}", state=True).path)
    copy, first = client.table(name), table.definition
    assert replace(copy.definition, name=first.name, id=first.id, version=first.version) == first
    assert copy.get([5, 6]).tobytes() == table.get([5, 6]).tobytes()


@pytest.mark.parametrize(
    ("suffix", "count", "dim"),
    [
        *((suffix, *shape) for suffix in SUFFIXES for shape in [(0, 1), (2, 16384)]),
        *((suffix, 4, 1) for suffix in ["parquet", "npy", "txt"]),
        ("txt", 0, 3),
        ("vec", 0, 3),
    ],
)
def test_the_extremes_of_shape(client, new_table, name, tmp_path, suffix, count, dim):
    table = new_table(dim)
    table.set(np.arange(count), np.ones((count, dim)))
    imported = import_table(client, name, export_table(table, tmp_path / f"t.{suffix}").path)
    assert (imported.rows, imported.digest, client.table(name).dim) == (count, table.digest(), dim)


def test_other_programs_read_an_export(new_table, tmp_path):
    table, key, row = new_table(3, "float16"), 2**62 + 1, [0.5, -2, 3]
    table.set([key], [row])
    paths = {suffix: export_table(table, tmp_path / f"t.{suffix}").path for suffix in SUFFIXES}
    tensors = safetensors.torch.load_file(paths["safetensors"])
    for arrays in (tensors, np.load(paths["npz"]), np.load(paths["npy"])):
        assert (arrays["keys"].tolist(), arrays["rows"].tolist()) == ([key], [row])
    assert pq.read_table(paths["parquet"]).to_pylist() == [{"key": key, "row": row}]
    lines = list(csv.reader((tmp_path / "t.csv").read_text().splitlines()))
    assert lines == [["key", "v0", "v1", "v2"], [str(key), "0.5", "-2", "3"]]


def test_a_projection_becomes_a_plain_table(client, new_table, name, tmp_path):
    table = new_table(2, optimizer=Adam(), initializer=Normal())
    table.set([1, 2], [[1, 2], [3, 4]])
    table.set_projection("sum", [[1], [1]])
    exported = export_table(table, tmp_path / "t.npz", projection="sum")
    assert import_table(client, name, exported.path).digest == exported.digest
    assert client.table(name).get([1, 2, 3]).tolist() == [[3], [7], [0]]
    with refused("INVALID_ARGUMENT", "no optimizer state"):
        export_table(table, tmp_path / "u.npz", projection="sum", state=True)


def test_the_digest_is_the_files_while_the_table_changes(client, new_table, name, tmp_path):
    table, keys = new_table(1), np.arange(100)
    table.set(keys, np.zeros((100, 1)))
    before = table.digest()
    exported = export_table(
        table, tmp_path / "t.npy", progress=lambda *_: table.add(keys, np.ones((100, 1)))
    )
    assert exported.digest not in (before, table.digest())
    assert import_table(client, name, exported.path).digest == exported.digest


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_interrupted_export_leaves_the_old_file_alone(new_table, tmp_path, suffix):
    def interrupt(*_):
        raise KeyboardInterrupt

    table, path = new_table(1), tmp_path / f"t.{suffix}"
    table.set([1], [[1]])
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt):
        export_table(table, path, overwrite=True, progress=interrupt)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_a_file_that_appears_meanwhile_is_spared(new_table, tmp_path):
    table, path = new_table(1), tmp_path / "t.csv"
    table.set([1], [[1]])
    with refused("ALREADY_EXISTS", "--overwrite"):
        export_table(table, path, progress=lambda *_: path.write_text("theirs"))
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "theirs")
    with refused("FAILED_PRECONDITION", "cannot write"):
        export_table(table, tmp_path / "absent" / "t.csv")
    with refused("INVALID_ARGUMENT", "only imported"):
        export_table(table, tmp_path / "t.pt")


@pytest.mark.parametrize("suffix", ["vec", "vec.gz"])
@pytest.mark.parametrize("dim", [1, 3])
def test_gensim_reads_an_export(client, new_table, name, tmp_path, suffix, dim):
    table, rows = new_table(dim), np.arange(2 * dim).reshape(2, dim) / 4
    table.set([7, -9], rows)
    path = export_table(table, tmp_path / f"t.{suffix}").path
    assert KeyedVectors.load_word2vec_format(path)[["7", "-9"]].tolist() == rows.tolist()
    assert import_table(client, name, path).digest == table.digest()


@pytest.mark.parametrize(
    ("suffix", "dtype"), [*((each, "float32") for each in SUFFIXES), *(("npz", t) for t in HALVES)]
)
def test_overflowed_rows_come_back_on_request(client, new_table, name, tmp_path, suffix, dtype):
    table = new_table(5, dtype)
    table.set([1, 2], [[2, -2, 2, -0.0, 2**-14], [1, 2, 3, 4, 5]])
    for factors in ([3e38, 3e38, 3e38, 1, 1], [1, 1, 0, 1, 1]):
        table.reduce([1], [factors], "mul")
    path = export_table(table, tmp_path / f"t.{suffix}").path
    with refused("INVALID_ARGUMENT", "is inf.*--allow-non-finite"):
        import_table(client, name, path)
    imported = import_table(client, name, path, reading=Reading(allow_non_finite=True))
    row = client.table(name).get([1]).astype(np.float32)
    np.testing.assert_array_equal(row, [[np.inf, -np.inf, np.nan, 0, 2**-14]])
    assert imported.digest == table.digest()
