"""Files that the first release read rightly, and that have only that reading."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from tests.formats.samples import IDS, KEYED, NUMBERED, ROWS, WORDS, listed


@pytest.mark.parametrize("header", ["", "a,b,c\n", "node,x,y\n", "item,v0,v1\n"])
@pytest.mark.parametrize("keys", [[0, 1], [7, 9]])
@pytest.mark.parametrize("whole", [[1, 2], [0, 0], [1.0, 3.0]])
def test_whole_numbers_among_the_elements(read, header, keys, whole):
    Path("t.csv").write_text(f"{header}{keys[0]},{whole[0]},0.5\n{keys[1]},{whole[1]},1.5\n")
    assert read("t.csv") == (keys, [[whole[0], 0.5], [whole[1], 1.5]])


def test_a_flag_among_floats_without_keys(read):
    pd.DataFrame({"x": [0.5, 1.5], "y": [1, 1], "z": [2.5, 3.5]}).to_parquet("t.parquet")
    assert read("t.parquet") == ([0, 1], [[0.5, 1, 2.5], [1.5, 1, 3.5]])


def test_our_own_text_export_is_keyed_by_its_first_column(read):
    Path("t.txt").write_text("0 100 0.5 0.25\n1 200 0.5 0.25\n")
    assert read("t.txt") == ([0, 1], [[100, 0.5, 0.25], [200, 0.5, 0.25]])


@pytest.mark.parametrize(
    "frame",
    [
        listed().rename(columns={"movie_id": "label"}),
        listed().rename(columns={"movie_id": "genre_id"}).assign(year=[1990, 1991, 1992]),
        listed().assign(director=WORDS).set_index("movie_id"),
        pd.DataFrame(ROWS, columns=[5, 6, 7]).assign(id=IDS),
    ],
)
def test_ids_that_nothing_rivals(read, frame):
    frame.to_parquet("t.parquet")
    assert read("t.parquet") == KEYED


def test_integers_under_a_header_of_numbers(read):
    Path("t.csv").write_text("0,1,2\n7,0.5,1.5\n")
    assert read("t.csv", header=True) == ([7], [[0.5, 1.5]])


def test_ids_padded_with_zeros(read):
    Path("t.csv").write_text("id,v0\n007,1\n012,2\n007,3\n")
    assert read("t.csv") == ([7, 12, 7], [[1], [2], [3]])


def test_files_that_are_no_series_are_numbered_as_given(read):
    paths = ["1f3a.npy", "20bc.npy", "3d00.npy"]
    for path, row in zip(paths, ROWS, strict=True):
        np.save(path, [row])
    assert read(*paths) == NUMBERED


@pytest.mark.parametrize(
    "entry",
    [
        {"label2id": {"bad": 0, "good": 1}},
        {"class_to_idx": {"cat": 0, "dog": 1}},
        {"user2id": {5: 0, 7: 1}},
        {"vocab": {"a": 0}},
        {"val_ids": [1]},
    ],
)
def test_a_checkpoints_other_vocabularies(read, entry):
    torch.save({"items.weight": torch.tensor(ROWS), **entry}, "t.pt")
    assert read("t.pt") == NUMBERED
