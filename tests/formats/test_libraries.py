"""Files as the real libraries write them, with their default options."""

import importlib
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch

from embedserve import InvalidArgument
from embedserve.formats import Reading, import_table
from tests.formats.samples import (
    IDS,
    KEYED,
    NUMBERED,
    ROWS,
    WORDS,
    hashed,
    listed,
    spark_folder,
    wide,
    word_vectors,
)

pytestmark = pytest.mark.usefixtures("small_chunks")


def arrow(vectors):
    return lambda path: pq.write_table(pa.table({"id": IDS, "features": vectors}), path)


def spark_vectors():
    """The struct of Spark ML's VectorUDT. The first is sparse."""
    dense = [{"type": 1, "size": None, "indices": None, "values": row} for row in ROWS.tolist()]
    sparse = {"type": 0, "size": 3, "indices": [0, 2], "values": ROWS[0, ::2].tolist()}
    return pa.array([sparse, *dense[1:]])


FRAMES = {
    "lists": listed,
    "arrays": lambda: listed().assign(embedding=list(ROWS)),
    "lists of NumPy's scalars": lambda: listed().assign(embedding=list(map(list, ROWS))),
    "lists and a title": lambda: listed().assign(title=['Rocket "2"', "a,\nb", "1984"]),
    "lists and other text": lambda: listed().assign(director=list("abc")),
    "lists by index": lambda: listed().set_index("movie_id"),
    "lists by index, and a category": lambda: (
        listed().assign(category_id=[4, 5, 6]).set_index("movie_id")
    ),
    "lists by a kept index": lambda: listed().set_index("movie_id", drop=False).rename_axis(None),
    "lists after reset_index": lambda: listed().reset_index(),
    "filtered lists": lambda: listed().set_axis([8, 2, 5]),
    "columns by unnamed index": lambda: pd.DataFrame(ROWS, IDS),
    "columns after reset_index": lambda: pd.DataFrame(ROWS, IDS).add_prefix("v").reset_index(),
    "columns by named index": lambda: pd.DataFrame(ROWS, pd.Index(IDS, name="film")),
    "columns, and the id last": lambda: pd.DataFrame(ROWS).add_prefix("e").assign(itemId=IDS),
    "columns": wide,
}
FRAME_WRITERS = {
    "t.parquet": lambda frame, path: frame.to_parquet(path),
    "t.csv": lambda frame, path: frame.to_csv(path),
    "t.csv.gz": lambda frame, path: frame.to_csv(path, sep=";"),
    "t.tsv": lambda frame, path: frame.to_csv(path, sep="\t"),
    "t.txt": lambda frame, path: frame.to_csv(path, sep=" "),
}

WRITERS = {
    "pandas without index.csv": lambda path: listed().to_csv(path, index=False),
    "pandas without header.csv": lambda path: wide().to_csv(path, index=False, header=False),
    "pandas with decimal commas.csv": lambda path: wide().to_csv(path, sep=";", decimal=","),
    "pandas series.csv": lambda path: pd.Series(ROWS.tolist(), IDS).to_csv(path),
    "pandas printed lists.parquet": lambda path: listed().astype(str).to_parquet(path),
    "pandas float ids.parquet": lambda path: wide().astype(float).to_parquet(path),
    "pandas partitions": lambda path: listed().to_parquet(path, partition_cols=["movie_id"]),
    "pandas records.npy": lambda path: np.save(path, wide().to_records(index=False)),
    "pandas ids as bytes.parquet": lambda path: (
        listed().assign(movie_id=[b"%d" % each for each in IDS]).to_parquet(path)
    ),
    "polars arrays.parquet": lambda path: pl.DataFrame({"id": IDS, "v": ROWS}).write_parquet(path),
    "polars lists.parquet": lambda path: pl.from_pandas(listed()).write_parquet(path),
    "polars.csv": lambda path: pl.DataFrame(ROWS).with_columns(id=pl.Series(IDS)).write_csv(path),
    "arrow.csv": lambda path: pa.csv.write_csv(pa.table(wide()), path),
    "arrow tensors.parquet": arrow(pa.FixedShapeTensorArray.from_numpy_ndarray(ROWS)),
    "spark vectors.parquet": arrow(spark_vectors()),
    "spark folder": spark_folder,
    "numpy.txt": lambda path: np.savetxt(path, np.column_stack([IDS, ROWS])),
    "numpy header.csv": lambda path: np.savetxt(
        path, np.column_stack([ROWS, IDS]), delimiter=",", header="x,y,z,id"
    ),
    "numpy column of ids.npz": lambda path: np.savez(path, ids=np.c_[IDS], vectors=ROWS),
    "gensim.txt": lambda path: word_vectors(IDS).save_word2vec_format(path),
    "gensim text.bin": lambda path: word_vectors(IDS).save_word2vec_format(path),
    "gensim.bin": lambda path: word_vectors(IDS).save_word2vec_format(path, binary=True),
    "gensim.bin.gz": lambda path: word_vectors(IDS).save_word2vec_format(path, binary=True),
    "gensim binary.vec": lambda path: word_vectors(IDS).save_word2vec_format(path, binary=True),
    "torch list.pt": lambda path: torch.save({"ids": IDS, "w": torch.tensor(ROWS)}, path),
    "torch vocabulary.pt": lambda path: torch.save(
        {"item2id": {IDS[row]: row for row in (2, 0, 1)}, "w": torch.tensor(ROWS)}, path
    ),
    "torch dict of batches.pt": lambda path: torch.save(
        dict(zip(IDS, torch.tensor(ROWS)[:, None], strict=True)), path
    ),
    "pandas.parquet.gzip": lambda path: listed().to_parquet(path, compression="gzip"),
    "pandas, saved twice.csv": lambda path: (
        pd.DataFrame(ROWS, IDS).to_csv(path) or pd.read_csv(path).to_csv(path)
    ),
    "torch dict.pt": lambda path: torch.save(dict(zip(IDS, torch.tensor(ROWS), strict=True)), path),
}


def by_key(keys, rows):
    return dict(zip(keys, rows, strict=True))


@pytest.mark.parametrize("path", FRAME_WRITERS)
@pytest.mark.parametrize("frame", FRAMES)
def test_pandas_frames(read, frame, path):
    FRAME_WRITERS[path](FRAMES[frame](), path)
    assert read(path) == KEYED


@pytest.mark.parametrize("path", WRITERS)
def test_other_writers(read, path):
    WRITERS[path](path)
    assert by_key(*read(path)) == by_key(*KEYED)


@pytest.mark.parametrize("ids", [[1, 2, 3], [30, 20, 10], [0, 1, 2]])
@pytest.mark.parametrize("name", ["movie_id", None])
def test_a_run_of_ids_that_pandas_keeps_only_in_metadata(read, ids, name):
    listed().assign(movie_id=ids).set_index("movie_id").rename_axis(name).to_parquet("t.parquet")
    assert pq.read_schema("t.parquet").names == ["embedding"]
    assert read("t.parquet") == (ids, ROWS.tolist())


def test_frames_without_ids_are_numbered(read):
    listed()[["embedding"]].to_parquet("t.parquet")
    pd.DataFrame(ROWS).add_prefix("v").to_csv("t.csv", index=False)
    assert read("t.parquet") == read("t.csv") == NUMBERED


def test_a_vector_that_numpy_wraps_over_lines(read):
    rows = np.arange(3 * 768, dtype=np.float32).reshape(3, -1) / 4
    listed().assign(embedding=list(rows)).to_csv("t.csv")
    assert read("t.csv") == (IDS, rows.tolist())


@pytest.mark.parametrize("pattern", ["out", "out/*", "out/part-*"])
@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_sparks_folder_however_it_is_named(read, pattern, kind):
    spark_folder("out", kind)
    assert read(*sorted(Path().glob(pattern))) == KEYED


@pytest.mark.parametrize("options", [{}, {"binary": True}, {"write_header": False}])
@pytest.mark.parametrize("words", [WORDS, ['"', "#", "2008"], [",", "#tag", "a\u00a0b"]])
def test_every_word_of_gensims_is_kept(read, options, words):
    word_vectors(words).save_word2vec_format("t.txt", **options)
    assert read("t.txt", hash_keys=True) == hashed(words)


@pytest.mark.parametrize("path", ["t.parquet", "t.csv", "t.tsv"])
def test_text_ids_are_hashed_as_they_were_written(read, path):
    words = ["#1", 'a "b",\nc', "007"]
    listed().assign(movie_id=words).set_index("movie_id").pipe(FRAME_WRITERS[path], path)
    assert read(path, hash_keys=True) == hashed(words)


def test_a_first_word_without_a_vector_is_not_taken_for_a_title(read):
    listed().assign(movie_id=WORDS, embedding=[None, *ROWS[1:]]).to_csv("t.csv", index=False)
    with pytest.raises(InvalidArgument, match="line 2"):
        read("t.csv", hash_keys=True)


@pytest.fixture(scope="module")
def torchrec():
    return importlib.import_module("torchrec")  # it takes seconds, so not while tests are collected


def bags(torchrec):
    configs = [
        torchrec.EmbeddingBagConfig(name=n, embedding_dim=4, num_embeddings=8, feature_names=[n])
        for n in ("movies", "users")
    ]
    return torchrec.EmbeddingBagCollection(configs), configs


def test_torchrecs_managed_collisions_give_each_id_the_models_row(read, torchrec):
    from torchrec.modules import mc_modules as mc
    from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

    tables, configs = bags(torchrec)
    modules = {
        each.name: mc.MCHManagedCollisionModule(8, torch.device("cpu"), mc.LFU_EvictionPolicy(), 1)
        for each in configs
    }
    collisions = mc.ManagedCollisionCollection(modules, configs)
    model = ManagedCollisionEmbeddingBagCollection(tables, collisions)
    ids = {"movies": [300, 100, 200, 200, 500], "users": [7, 9, 9, 9, 8]}
    values, lengths = torch.tensor(ids["movies"] + ids["users"]), torch.ones(10, dtype=torch.int64)
    batch = torchrec.KeyedJaggedTensor.from_lengths_sync(list(ids), values, lengths)
    model(batch)
    looked_up = model.eval()(batch)[0]
    torch.save(model.state_dict(), "t.pt")
    for name in ids:
        found = read("t.pt", rows=f"_embedding_module.embedding_bags.{name}.weight")
        assert by_key(*found) == by_key(ids[name], looked_up[name].tolist())


def test_torchrecs_quantized_bytes_are_not_taken_for_numbers(client, name, tmp_path, torchrec):
    from torch.ao.quantization import PlaceholderObserver, QConfig
    from torchrec.quant import EmbeddingBagCollection

    tables, path = bags(torchrec)[0], tmp_path / "t.pt"
    reading = Reading(rows="embedding_bags.movies.weight")
    observers = (PlaceholderObserver.with_args(dtype=each) for each in (torch.float, torch.qint8))
    tables.qconfig = QConfig(*observers)
    torch.save(EmbeddingBagCollection.from_float(tables).state_dict(), path)
    with pytest.raises(InvalidArgument, match="from before quantization"):
        import_table(client, name, path, reading=reading)
    torch.save(tables.state_dict(), path)
    import_table(client, name, path, reading=reading)
    expected = tables.embedding_bags["movies"].weight.tolist()
    assert client.table(name).get(range(8)).tolist() == expected
