"""docs/format.md says what the code does."""

import ast
import re
import struct
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from embedserve.core.dtypes import DTYPES
from embedserve.core.hashing import key_hashes, shard_of
from embedserve.core.initializers import Normal, Uniform, seed_from_name
from embedserve.engine.storage import encoding
from embedserve.engine.storage.records import FORMAT_VERSION
from embedserve.engine.table.digest import digest_rows
from embedserve.engine.table.initial import initial_rows
from tests.storage.cluster import ROOT, counted

DOC = (Path(__file__).parents[2] / "docs/format.md").read_text()


def rows_under(first_heading):
    """The cells of the tables whose first column has this heading."""
    bodies = re.findall(rf"^\| {first_heading} \|.*\n.*\n((?:\|.*\n)+)", DOC, re.MULTILINE)
    assert bodies
    lines = "".join(bodies).replace("`", "").splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def test_the_shard_hashs_vectors():
    for key, hashed, *shards in rows_under("key"):
        keys = np.array([int(key)])
        assert f"{key_hashes(keys)[0]:016x}" == hashed
        assert [str(shard_of(keys, count)[0]) for count in (2, 3, 1024)] == shards


def test_the_initializers_vectors():
    for kind, first, second, seed, key, values in rows_under("initializer"):
        if kind == "Normal":
            initializer = Normal(mean=float(first), std=float(second), seed=int(seed))
        else:
            initializer = Uniform(float(first), float(second), int(seed))
        expected = np.array(values.split(","), np.float32)
        assert initial_rows(initializer, np.array([int(key)]), 3).tobytes() == expected.tobytes()
    for name, seed in rows_under("name"):
        assert seed_from_name(name) == int(seed)


def test_the_digests_vectors():
    for dtype, spelled, digest in rows_under("type"):
        rows = ast.literal_eval(spelled)
        values = np.array(list(rows.values()), DTYPES[dtype]).reshape(-1, 2)
        assert f"{digest_rows(np.array(list(rows), np.int64), values):032x}" == digest


def test_every_stored_field_is_documented():
    documented = {name: set(re.findall(r"\w+", fields)) for name, fields in rows_under("value")}
    for kind, fields in encoding._field_names.items():
        assert set(fields) <= documented.get(encoding._tags[kind], set()), kind


def test_a_file_is_laid_out_as_documented(disk):
    assert f"The format version is **{FORMAT_VERSION}**" in DOC
    counted(disk).close()
    data = disk.node(ROOT / "embedserve.manifest").now
    magic, version, kind, mark, checksum = struct.unpack_from("<8sI4sQQ", data)
    assert (magic, version, kind) == (b"EMBEDSRV", FORMAT_VERSION, b"MANI")
    assert checksum == xxh3_64_intdigest(data[:24])
    payload = struct.pack("<Q", 48) + b'{"$":"Layout","generation":1,"shard_count":1}'.ljust(48)
    header = struct.pack("<4Q", mark, 1, 0, len(payload))
    assert data[32:] == header + struct.pack("<Q", xxh3_64_intdigest(header + payload)) + payload
