"""Where keys come from: names, other files, and text."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch

from embedserve import InvalidArgument, hash_keys
from tests.formats.samples import IDS, KEYED, NUMBERED, ROWS, WORDS, hashed, listed

pytestmark = pytest.mark.usefixtures("small_chunks")

# XXH3 multiplies the two halves of 16 bytes, each masked by its secret. These swap the factors.
TWINS = [half * 2 + "-and-a-same-tail" for half in ("\u1f2ca\U000249d2", "%CAt$!A0")]


def test_the_vectors_in_the_docs(pytestconfig):
    vectors = {"": 0x2D06800538D394C2, "a": 0xE6C632B61E964E1F - 2**64}
    assert hash_keys(list(vectors)).tolist() == list(vectors.values())
    page = (pytestconfig.rootpath / "docs/import-export.md").read_text()
    for text in ["", "a", "SKU-1", "naïve"]:
        assert f'| `"{text}"` | {hash_keys(text)} |' in page


def test_hash_keys_keeps_the_shape_of_any_collection():
    keys = hashed(WORDS)[0]
    for words in (WORDS, np.array(WORDS), pd.Series(WORDS), iter(WORDS), dict.fromkeys(WORDS)):
        assert hash_keys(words).tolist() == keys
    assert hash_keys([WORDS, WORDS]).tolist() == [keys, keys]
    assert (hash_keys(WORDS[0]).tolist(), hash_keys([]).dtype) == (keys[0], np.int64)


@pytest.mark.parametrize("bad", [7, None, b"a", "\udcff", ["b", "c"]])
def test_hash_keys_takes_only_text(bad):
    with pytest.raises(InvalidArgument):
        hash_keys(["a", bad])


def test_two_ids_that_collide_are_refused_but_not_one_that_repeats(read):
    listed().assign(movie_id=[TWINS[0], "b", TWINS[0]]).to_parquet("a.parquet")
    listed().assign(movie_id=["c", "b", TWINS[1]]).to_parquet("b.parquet")
    assert len(read("a.parquet", hash_keys=True)[0]) == 3
    with pytest.raises(InvalidArgument, match="hash to the same key") as refusal:
        read("a.parquet", "b.parquet", hash_keys=True)
    assert all(repr(twin) in str(refusal.value) for twin in TWINS)
    listed().assign(movie_id=["c", "b", "renamed"]).to_parquet("b.parquet")
    assert len(set(read("a.parquet", "b.parquet", hash_keys=True)[0])) == 4


def test_integers_are_hashed_as_their_digits_in_every_format(read):
    listed().to_parquet("t.parquet")
    listed().to_csv("t.csv")
    expected = hashed(list(map(str, IDS)))
    assert read("t.parquet", hash_keys=True) == read("t.csv", hash_keys=True) == expected


def test_ids_that_look_like_vectors_are_still_ids(read):
    words = ["12 34", "5 6", "7 8"]
    listed().assign(movie_id=words).to_parquet("t.parquet")
    assert read("t.parquet", hash_keys=True) == hashed(words)


def test_skipping_words_spares_no_damaged_key(read):
    Path("t.csv").write_text("1,0.5\nTotal,1\n1.2E+18,2\n")
    with pytest.raises(InvalidArgument, match=r"line 3.*went through a float"):
        read("t.csv", skip_text_keys=True)


def test_names_pair_ids_with_their_rows(read):
    np.savez("t.npz", user_ids=[4, 5, 6], item_ids=IDS, user_factors=-ROWS, item_factors=ROWS)
    assert read("t.npz", rows="item_factors") == KEYED
    frame = listed().rename(columns={"movie_id": "item"}).assign(category_id=[4, 5, 6])
    frame[["category_id", "item", "embedding"]].to_parquet("t.parquet")
    assert read("t.parquet") == KEYED


def test_a_file_of_ids_spans_the_files_of_rows(read):
    np.save("a.npy", ROWS[:1])
    np.savetxt("b.tsv", ROWS[1:], delimiter="\t")
    np.save("ids.npy", IDS)
    Path("words.txt").write_text("\n".join(['"', "#", "New York"]))
    assert read("a.npy", "b.tsv", keys="ids.npy") == KEYED
    pd.Series(IDS, name="movie_id").to_csv("ids.csv", index=False)
    assert read("a.npy", "b.tsv", keys="ids.csv") == KEYED
    expected = hashed(['"', "#", "New York"])
    assert read("a.npy", "b.tsv", keys="words.txt", hash_keys=True) == expected
    with pytest.raises(InvalidArgument, match="3 ids for 2 rows"):
        read("b.tsv", keys="ids.npy")
    with pytest.raises(InvalidArgument, match="3 ids, and there are more rows"):
        read("b.tsv", "b.tsv", keys="ids.npy")


def test_managed_collisions_without_the_modules_path(read):
    arrays = {
        "_mch_sorted_raw_ids": np.array([100, 200, 300, 2**63 - 1]),
        "_mch_remapped_ids_mapping": np.array([1, 2, 0, 3]),
        "weight": np.arange(4, dtype=np.float32)[:, None],
    }
    safetensors.numpy.save_file(arrays, "t.safetensors")
    assert read("t.safetensors") == ([300, 100, 200], [[0], [1], [2]])
    del arrays["_mch_remapped_ids_mapping"]
    safetensors.numpy.save_file(arrays, "t.safetensors")
    with pytest.raises(InvalidArgument, match="need '_mch_remapped_ids_mapping'"):
        read("t.safetensors")


@pytest.mark.parametrize("path", ["t.parquet", "t.csv"])
def test_columns_after_a_named_id_describe_it(read, path):
    frame = listed().rename(columns={"movie_id": "track_id"}).assign(artist=WORDS, plays=[4, 5, 6])
    frame.to_parquet("t.parquet")
    frame.to_csv("t.csv")
    assert read(path) == KEYED


def test_a_groups_id_is_refused_wherever_it_first_repeats(read):
    for path, isbns in (("a.parquet", IDS), ("b.parquet", [1, 2, 3])):
        pd.DataFrame({"shop_id": [4, 5, 6], "isbn": isbns, "v": list(ROWS)}).to_parquet(path)
    with pytest.raises(InvalidArgument, match=r"'shop_id' repeats.*could be 'shop_id', 'isbn'"):
        read("a.parquet", "b.parquet")
    assert read("a.parquet", "b.parquet", keys="isbn")[0] == [*IDS, 1, 2, 3]


@pytest.mark.parametrize("first", ["a,,", "a,NA,NA", "a", "a;0.5;1.5"])
def test_a_damaged_first_row_with_a_text_id_is_no_header(read, first):
    Path("t.csv").write_text(f"{first}\nb,2.5,3.5\nc,4.5,5.5\n")
    with pytest.raises(InvalidArgument, match="line 1 could be a header or a damaged row"):
        read("t.csv", hash_keys=True)


def test_an_id_may_repeat_in_a_log_of_updates(read):
    listed().assign(movie_id=[7, 9, 7], updated_at=[1, 2, 3]).to_parquet("t.parquet")
    assert read("t.parquet") == ([7, 9, 7], ROWS.tolist())


@pytest.mark.parametrize("devices", [[0, 1], [2, 1, 0]])
def test_a_checkpoints_devices_are_not_its_keys(read, devices):
    torch.save({"weight": torch.tensor(ROWS), "args": {"gpu_ids": devices}}, "t.pt")
    assert read("t.pt") == NUMBERED
