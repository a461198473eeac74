"""Each refusal names its cause, and saving the file as it says gives the right rows."""

import bz2
import re
import struct
from argparse import Namespace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed.checkpoint

from tests.formats.samples import (
    IDS,
    KEYED,
    NUMBERED,
    ROWS,
    WORDS,
    hashed,
    listed,
    spark_folder,
    word_vectors,
)
from tests.formats.writers import (
    TENSOR,
    csv,
    gensim,
    hashing,
    ids_beside,
    npz,
    numbered_parts,
    parquet,
    saved,
    text,
    with_flags,
)


def printed(vectors):
    return csv(lambda: listed().assign(embedding=list(vectors)))


def filtered_by_arrow(name="movie_id"):
    listed()[["embedding"]].set_axis(pd.RangeIndex(1, 4, name=name)).to_parquet("t.parquet")
    pq.write_table(pq.read_table("t.parquet")[1:], "t.parquet")
    return ["t.parquet"]


def appended():
    with Path("t.npy").open("wb") as file:
        np.save(file, ROWS[:1])
        np.save(file, ROWS[1:])
    return ["t.npy"]


# What to write, the cause and the advice, what following it writes, and the rows.
SAVING_AGAIN = {
    "printed tensors": (
        printed(TENSOR),
        r"digits left out.*\.tolist",
        printed(ROWS.tolist()),
        KEYED,
    ),
    "long arrays": (
        printed(np.ones((3, 1001))),
        r"elements left out.*\.tolist",
        csv(listed),
        KEYED,
    ),
    "bytes": (
        parquet(lambda: listed().assign(embedding=[row.tobytes() for row in ROWS])),
        "bytes of an unknown type; save them as lists",
        parquet(listed),
        KEYED,
    ),
    "a column for each id": (
        parquet(lambda: pd.DataFrame(dict(zip(IDS, ROWS, strict=True)))),
        "may be ids, each over its vector.*transposed",
        parquet(lambda: pd.DataFrame(dict(zip(IDS, ROWS, strict=True))).T),
        KEYED,
    ),
    "a stale index": (
        filtered_by_arrow,
        "3 ids for 2 rows; save the frame with index=True",
        lambda: listed().set_index("movie_id").to_parquet("t.parquet", index=True) or ["t.parquet"],
        KEYED,
    ),
    "a stale index without a name": (
        lambda: filtered_by_arrow(None),
        "3 ids for 2 rows; save the frame with index=True",
        lambda: (
            listed()[["embedding"]].set_axis(IDS).to_parquet("t.parquet", index=True)
            or ["t.parquet"]
        ),
        KEYED,
    ),
    "a fastText model": (
        lambda: Path("t.bin").write_bytes(struct.pack("<ii", 793712314, 12)) and ["t.bin"],
        "fastText model; import the .vec file",
        lambda: word_vectors(IDS).save_word2vec_format("t.vec") or ["t.vec"],
        KEYED,
    ),
    "a job that has not ended": (
        lambda: spark_folder("t") or Path("t/_temporary").mkdir() or ["t"],
        "has not written all parts; import it once the job has succeeded",
        lambda: Path("t/_temporary").rmdir() or ["t"],
        KEYED,
    ),
    "nothing to hash": (
        hashing(lambda: ids_beside("ids.npy", lambda path: np.save(path, WORDS))[:1]),
        "no ids to hash; name their file with --keys",
        hashing(lambda: ["vectors.npy", "--keys", "ids.npy"]),
        hashed(WORDS),
    ),
    "nothing but words to skip": (
        with_flags(gensim(WORDS), "--skip-text-keys"),
        "every id is text; give --hash-keys instead",
        hashing(gensim(WORDS)),
        hashed(WORDS),
    ),
    "objects": (
        with_flags(npz(vocab=np.array(WORDS, object), rows=ROWS), "--keys", "vocab"),
        r"pickled.*astype\(str\)",
        hashing(npz(ids=np.array(WORDS, object).astype(str), rows=ROWS)),
        hashed(WORDS),
    ),
    "a whole model": (
        saved(torch.nn.Embedding.from_pretrained(TENSOR)),
        r"Embedding.*save model.state_dict\(\)",
        saved(torch.nn.Embedding.from_pretrained(TENSOR).state_dict()),
        NUMBERED,
    ),
    "arrays in a torch file": (
        saved({"ids": np.array(IDS), "w": TENSOR}),
        "numpy.*torch.from_numpy",
        saved({"ids": torch.from_numpy(np.array(IDS)), "w": TENSOR}),
        KEYED,
    ),
    "a checkpoint's settings": (
        saved({"args": Namespace(), "model": {"w": TENSOR}}),
        "argparse.Namespace.*save the tensors alone",
        saved({"w": TENSOR}),
        NUMBERED,
    ),
    "RecBole's protocol": (
        saved({"w": TENSOR}, pickle_protocol=4),
        "protocol 4.*default protocol",
        saved({"w": TENSOR}),
        NUMBERED,
    ),
    "gensim's own file": (
        lambda: word_vectors(IDS).save("t.kv") or ["t.kv"],
        "save_word2vec_format",
        gensim(IDS),
        KEYED,
    ),
    "JSON": (
        lambda: listed().to_json("t.json") or ["t.json"],
        "load it with pandas, and save it by to_parquet",
        parquet(lambda: pd.read_json("t.json")),
        KEYED,
    ),
    "ids in Latin-1": (
        hashing(csv(lambda: listed().assign(movie_id=WORDS), encoding="latin-1")),
        "line 3, column 2.*save the file as UTF-8",
        hashing(csv(lambda: listed().assign(movie_id=WORDS))),
        hashed(WORDS),
    ),
    "ids with outer spaces": (
        hashing(csv(lambda: listed().assign(movie_id=["a", " a", "b"]))),
        "outer spaces.*Parquet",
        hashing(parquet(lambda: listed().assign(movie_id=["a", " a", "b"]))),
        hashed(["a", " a", "b"]),
    ),
    "thousands": (
        text(b"7\t0,25\t1 234,5"),
        "'1 234,5'.*without thousands separators",
        text(b"7\t0,25\t1234,5"),
        ([7], [[0.25, 1234.5]]),
    ),
    "a stray quote": (
        text(b'id,title,v0\n7,"Up,1\n8,b,2'),
        "line 2: a quote is not closed.*double those inside",
        text(b'id,title,v0\n7,"""Up",1\n8,b,2'),
        ([7, 8], [[1], [2]]),
    ),
    "a table with a log": (
        lambda: spark_folder("t") or Path("t/_delta_log").mkdir() or ["t"],
        "knows which parts are current.*plain Parquet",
        parquet(listed),
        KEYED,
    ),
    "arrays appended to one file": (
        appended,
        "more bytes follow.*a file of its own",
        lambda: np.save("a.npy", ROWS[:1]) or np.save("b.npy", ROWS[1:]) or ["a.npy", "b.npy"],
        NUMBERED,
    ),
    "an array for each id": (
        npz(**dict(zip(map(str, IDS), ROWS, strict=True))),
        "stack the vectors into one such array, and save their ids",
        npz(ids=IDS, vectors=ROWS),
        KEYED,
    ),
    "a packed file": (
        lambda: listed().to_csv("t.csv.bz2") or ["t.csv.bz2"],
        "unpack it first",
        lambda: text(bz2.decompress(Path("t.csv.bz2").read_bytes()))(),
        KEYED,
    ),
    "an array of arrays": (
        lambda: np.save("t.npy", pd.Series(list(ROWS)).to_numpy()) or ["t.npy"],
        r"pickled.*numpy\.stack",
        lambda: np.save("t.npy", np.stack(pd.Series(list(ROWS)).to_numpy())) or ["t.npy"],
        NUMBERED,
    ),
    "too few ids": (npz(ids=[1], rows=ROWS), "one id a row", npz(ids=IDS, rows=ROWS), KEYED),
    "ids rounded by a float": (
        npz(ids=np.float32([2**24 + 1]), rows=ROWS[:1]),
        "loses digits.*as integers",
        npz(ids=[2**24 + 1], rows=ROWS[:1]),
        ([2**24 + 1], ROWS[:1].tolist()),
    ),
    "a file of ids with pandas' index": (
        lambda: ["--keys", "ids.csv", *ids_beside("ids.csv", pd.Series(IDS, name="id").to_csv)],
        "a file of ids with no other column",
        lambda: (
            pd.Series(IDS, name="id").to_csv("ids.csv", index=False)
            or ["vectors.npy", "--keys", "ids.csv"]
        ),
        KEYED,
    ),
    "two columns of one name in Parquet": (
        lambda: pq.write_table(pa.table([IDS, IDS], ["id", "id"]), "t.parquet") or ["t.parquet"],
        "the same name; rename one",
        parquet(lambda: listed().assign(copy=IDS)),
        KEYED,
    ),
    "two columns of one name in text": (
        with_flags(text(b"id,id,v0,v1\n7,8,1,2"), "--keys", "id", "--rows", "v*"),
        "rename all but one",
        with_flags(text(b"id,old,v0,v1\n7,8,1,2"), "--keys", "id", "--rows", "v*"),
        ([7], [[1, 2]]),
    ),
    "a vector like a number": (
        text(b"7\t1 234.5"),
        "in brackets if it is a vector",
        text(b"7\t[1 234.5]"),
        ([7], [[1, 234.5]]),
    ),
    "parts in a shell's order": (
        lambda: numbered_parts() and sorted(map(str, Path("out").iterdir())),
        "list them as 'out/part-1.npy', 'out/part-2.npy', 'out/part-10.npy'",
        lambda: [f"out/part-{number}.npy" for number in (1, 2, 10)],
        NUMBERED,
    ),
}


@pytest.mark.parametrize("case", SAVING_AGAIN)
def test_saving_it_as_advised_gives_the_right_rows(importer, case):
    write, advice, write_again, expected = SAVING_AGAIN[case]
    assert re.search(advice, importer.refusal(*write()))
    importer.gives(expected, *write_again())


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        ("1.234E+3,0.5,1", "spreadsheet.*as text"),
        ('"1,234",0.5,1', "without thousands separators"),
        ("1.234,0.5,1", "without thousands separators"),
        ("#REF!,0.5,1", "mend the cell"),
        ("l234,0.5x,1.0x", "damaged row.*mend it"),
    ],
)
def test_mending_text_as_advised_gives_the_right_rows(importer, content, advice):
    assert re.search(advice, importer.refusal(*text(f"{content}\n7,2,3".encode())()))
    importer.gives(([1234, 7], [[0.5, 1], [2, 3]]), *text(b"1234,0.5,1\n7,2,3")())


@pytest.mark.parametrize("first_id", [20_000_000, 2**60])
def test_ids_that_floats_round_together_are_not_taken_for_an_element(importer, first_id):
    ids = [first_id, first_id + 1, first_id + 2]
    pd.concat([pd.Series(ids), pd.DataFrame(ROWS)], axis=1).to_csv("t.csv", header=False)
    assert "'column 2'; choose with --keys" in importer.refusal("t.csv")
    importer.gives((ids, ROWS.tolist()), "t.csv", "--keys", "column 2")


@pytest.mark.parametrize("rounded_id", [float(f"{1234567:g}"), np.float32(2**25 + 1)])
def test_ids_that_were_rounded_before_saving_are_not_taken_for_an_element(importer, rounded_id):
    np.save("t.npy", np.column_stack([[rounded_id] * 3, ROWS]).astype(np.float64))
    assert "'column 1'" in importer.refusal("t.npy")


def test_a_column_of_years_that_repeat_is_an_element(importer):
    rows = np.column_stack([ROWS, [1999, 1999, 2004]]).astype(np.float32)
    np.save("t.npy", rows)
    importer.gives((NUMBERED[0], rows.tolist()), "t.npy")


def test_partitions_of_a_frame_whose_positions_are_its_ids(importer):
    frame = pd.DataFrame({"emb": ROWS.tolist(), "year": [1, 0, 1]})
    frame.to_parquet("lost", partition_cols=["year"])
    assert "index=True" in importer.refusal("lost")
    frame.to_parquet("kept", partition_cols=["year"], index=True)
    importer.gives(NUMBERED, "kept")
