import re
from pathlib import Path

import numpy as np
import pytest

from embedserve import Normal, hash_keys


def values_of(outcome):
    return [row["values"] for row in outcome.json["rows"]]


def test_every_spelling_of_a_key_stays_exact(cli, new_table):
    table = new_table(dim=1, dtype="int32")
    table.set([-1, -(2**63), 2**53 + 1, 7, -255], [[1], [2], [3], [2**31 - 1], [5]])
    keys = [-1, 2**64 - 1, -(2**63), 2**63, 2**53 + 1, 2**53]
    rows = cli("get", table.name, *keys, "007", "--json", "-0xFF").json["rows"]
    assert [row["key"] for row in rows] == [*map(str, keys), "7", "-255"]
    assert [row["values"] for row in rows] == [[1], [1], [2], [2], [3], [0], [2**31 - 1], [5]]
    assert [row["key"] for row in rows if not row["found"]] == [str(2**53)]


def test_text_is_a_line_a_key(cli, new_table):
    table = new_table(dim=2)
    table.set([-5], [[0.1, -2]])
    assert cli("get", table.name, -5, 6).text == "-5\t0.1 -2.0\n6\t0.0 0.0\t(no row)\n"


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_printed_numbers_read_back_as_the_same_bits(cli, new_table, dtype):
    table = new_table(dim=500, dtype=dtype, initializer=Normal(std=1e-3))
    printed = np.array(values_of(cli("get", table.name, 1, "--json")), np.float32)
    assert printed.tobytes() == table.get([1]).astype(np.float32).tobytes()


def test_overflowed_rows_are_valid_json(cli, new_table):
    table = new_table(dim=3)
    table.add([1, 1], [[3e38, -3e38, 3e38]] * 2)
    table.reduce([1], [[1, 1, 0]], "mul")
    assert values_of(cli("get", table.name, 1, "--json")) == [["Infinity", "-Infinity", "NaN"]]


def test_missing_keys(cli, new_table):
    get = ("get", new_table(dim=1, initializer=Normal(mean=3, std=0)).name, 9, "--json")
    assert values_of(cli(*get)) == [[3]]
    assert values_of(cli(*get, "--missing", "zeros")) == [[0]]
    assert "9, which has no row" in cli(*get, "--missing", "error").complaint


def test_projections(cli, new_table):
    table = new_table(dim=2)
    table.set_projection("sum", [[1], [1]])
    table.set([1], [[2, 3]])
    assert values_of(cli("get", table.name, 1, "--projection", "sum", "--json")) == [[5]]
    assert "no projection 'x'" in cli("get", table.name, 1, "--projection", "x").complaint


@pytest.mark.parametrize("key", [2**64, -(2**63) - 1])
def test_a_key_beyond_64_bits_is_refused(cli, new_table, key):
    assert f"{key}; expected a 64-bit integer" in cli("get", new_table().name, key).complaint


def test_digest(cli, new_table):
    table = new_table(dim=1)
    table.set([1], [[1]])
    assert cli("digest", table.name).text == table.digest() + "\n"
    assert cli("digest", table.name, "--json").json["digest"] == table.digest()


def test_purge_erases_keys_and_text_ids(cli, server, client, new_table):
    table, rows = new_table(dim=4), np.random.default_rng(1).random((3, 4), np.float32)
    table.set([-5, *hash_keys(["ann"]), 6], rows)
    assert cli("purge", table.name, -5, 9).text == f"purged 2 key(s) of table {table.name!r}\n"
    assert cli("purge", table.name, "ann", "--hash-keys").text
    assert table.count() == 1
    assert "no table 'nobody'" in cli("purge", "nobody", 1).complaint
    root = Path(re.findall(r"data in (\S+);", server.log)[0])
    files = [path.read_bytes() for path in root.rglob("*") if path.is_file()]
    assert [any(row.tobytes() in data for data in files) for row in rows] == [False, False, True]
