"""Three rows, and the objects that other libraries hold them in."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from gensim.models import KeyedVectors
from xxhash import xxh3_64_digest

IDS = [70, 9, 31]
WORDS = ["SKU-1", "naïve", "</s>"]
ROWS = np.array([[0.5, 0, -2.5], [3.25, 4.5, 5], [-6.5, 7.75, 8.5]], np.float32)
KEYED = IDS, ROWS.tolist()
NUMBERED = [0, 1, 2], ROWS.tolist()


def hashed(words):
    keys = [int.from_bytes(xxh3_64_digest(word.encode()), signed=True) for word in words]
    return keys, ROWS.tolist()


def listed():
    return pd.DataFrame({"movie_id": IDS, "embedding": ROWS.tolist()})


def wide():
    return pd.DataFrame(ROWS, pd.Index(IDS, name="movie_id")).add_prefix("v").reset_index()


def word_vectors(words):
    vectors = KeyedVectors(3)
    vectors.add_vectors(list(map(str, words)), ROWS)
    return vectors


def spark_folder(path, kind="parquet"):
    """As Spark leaves it: a marker, checksums, and a first part without rows."""
    folder = Path(path)
    folder.mkdir()
    (folder / "_SUCCESS").touch()
    (folder / "._SUCCESS.crc").write_bytes(b"crc\0")
    for number, rows in enumerate([slice(0), slice(2), slice(2, 3)]):
        part = folder / f"part-0000{number}-c000.{kind}"
        if kind == "csv":
            wide()[rows].to_csv(part, index=False, header=False)
        else:
            pq.write_table(pa.table({"id": IDS, "features": ROWS.tolist()})[rows], part)
