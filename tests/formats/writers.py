"""Each gives a function that writes a file, and returns the words that import it."""

from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint

from tests.formats.samples import (
    ROWS,
    word_vectors,
)

TENSOR = torch.tensor(ROWS)
OTHERS = [4, 5, 6]


def csv(frame, **options):
    return lambda: frame().to_csv("t.csv", **options) or ["t.csv"]


def parquet(frame):
    return lambda: frame().to_parquet("t.parquet") or ["t.parquet"]


def npz(*arrays, **named):
    return lambda: np.savez("t.npz", *arrays, **named) or ["t.npz"]


def saved(value, **options):
    return lambda: torch.save(value, "t.pt", **options) or ["t.pt"]


def text(content):
    return lambda: Path("t.csv").write_bytes(content) and ["t.csv"]


def gensim(words, **options):
    return lambda: word_vectors(words).save_word2vec_format("t.bin", **options) or ["t.bin"]


def with_flags(write, *flags):
    return lambda: [*write(), *flags]


def ids_beside(path, write):
    np.save("vectors.npy", ROWS)
    write(path)
    return ["vectors.npy", path]


def numbered_parts():
    Path("out").mkdir()
    for number, row in zip((1, 2, 10), ROWS, strict=True):
        np.save(f"out/part-{number}.npy", [row])
    return ["out"]


def hashing(write):
    return with_flags(write, "--hash-keys")
