"""Each refusal names its cause, and the flag that it advises gives the right rows."""

import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed.checkpoint

from embedserve.cli.app import run
from tests.formats.samples import (
    IDS,
    KEYED,
    NUMBERED,
    ROWS,
    WORDS,
    hashed,
    listed,
    wide,
)
from tests.formats.writers import (
    OTHERS,
    TENSOR,
    csv,
    gensim,
    ids_beside,
    npz,
    numbered_parts,
    parquet,
    saved,
    text,
    with_flags,
)


def unheaded_titles():
    wide().assign(title="Up")[["movie_id", "title", "v0", "v1", "v2"]].to_csv(
        "t.csv", index=False, header=False
    )
    return ["t.csv"]


# What to write, the cause, the advice as the refusal words it, what is typed for it, and the rows.
FLAGS = {
    "two lists": (
        csv(lambda: listed().assign(user_vec=(-ROWS).tolist()), index=False),
        "the rows could be 'embedding', 'user_vec'",
        "--rows embedding",
        KEYED,
    ),
    "two ids": (
        parquet(lambda: listed().assign(user_id=OTHERS)),
        "the keys could be 'movie_id', 'user_id'",
        "--keys movie_id",
        KEYED,
    ),
    "an id beside a column that may be one": (
        parquet(lambda: listed().rename(columns={"movie_id": "film"}).assign(shop_id=OTHERS)),
        "the keys could be 'film', 'shop_id'",
        "--keys film",
        KEYED,
    ),
    "a column between the index and the elements": (
        csv(lambda: wide().set_axis(["film", "x", "y", "z"], axis=1)),
        "the keys could be 'Unnamed: 0', 'film'",
        "--keys film",
        KEYED,
    ),
    "an index beside a category": (
        parquet(lambda: listed().set_axis(IDS).drop(columns="movie_id").assign(genre_id=OTHERS)),
        "the keys could be 'genre_id', '__index_level_0__'",
        "--keys __index_level_0__",
        KEYED,
    ),
    "an index beside ids that repeat": (
        csv(lambda: listed().set_axis(IDS).drop(columns="movie_id").assign(shop_id=[4, 4, 6])),
        "'shop_id' repeats",
        "--keys 'Unnamed: 0'",
        KEYED,
    ),
    "ids as floats beside ids that repeat": (
        parquet(
            lambda: pd.DataFrame({"isbn": np.array(IDS, float), "author_id": 4, "v": list(ROWS)})
        ),
        "'author_id' repeats",
        "--keys isbn",
        KEYED,
    ),
    "only a category": (
        npz(category_ids=[4, 4, 6], vectors=ROWS),
        "'category_ids' repeats",
        "--no-keys",
        NUMBERED,
    ),
    "names to hash beside an index": (
        with_flags(
            parquet(lambda: pd.DataFrame({"name": WORDS, "v": list(ROWS)}, [0, 2, 5])),
            "--hash-keys",
        ),
        "the keys could be 'name', '__index_level_0__'",
        "--keys name",
        hashed(WORDS),
    ),
    **{
        f"ids of {kind.__name__} after the elements, as {save.__name__}": (
            save(
                lambda kind=kind: pd.DataFrame(ROWS + 0.125, columns=list("xyz")).assign(
                    node=np.array(IDS, kind)
                ),
                **options,
            ),
            "the keys could be 'node'",
            "--keys node",
            (IDS, (ROWS + 0.125).tolist()),
        )
        for kind in (int, float)
        for save, options in ((parquet, {}), (csv, {"index": False}))
    },
    "TorchRec's hashed slots": (
        with_flags(
            saved({"_hash_zch_identities": torch.tensor(IDS)[:, None], "weight": TENSOR}),
            "--rows",
            "weight",
        ),
        "which import cannot follow",
        "--no-keys",
        NUMBERED,
    ),
    "a shuffled index and ids without a header": (
        with_flags(csv(lambda: wide().set_axis([5, 2, 8]), header=False), "--keys", "column 2"),
        "the column 'column 1' is not named like the others",
        "--rows 'column 3..column 5'",
        KEYED,
    ),
    "ids stacked beside the elements": (
        csv(lambda: pd.DataFrame(np.column_stack([IDS, ROWS]))),
        "the keys could be 'Unnamed: 0', '0'",
        "--keys 0",
        KEYED,
    ),
    "a vocabulary that starts at 1": (
        saved({"item2idx": {70: 1, 9: 2}, "w": TENSOR}),
        "the keys, 'item2idx', have shape",
        "--no-keys",
        NUMBERED,
    ),
    "decimals as text ids": (
        lambda: [*text(b"code,v0\n1.10,2\n1.1,3")(), "--hash-keys"],
        "'code' holds decimals",
        "--keys code",
        (hashed(["1.10", "1.1"])[0], [[2], [3]]),
    ),
    "row numbers and ids without a header": (
        csv(wide, header=False),
        "the keys could be 'column 1', 'column 2'",
        "--keys 'column 2'",
        KEYED,
    ),
    "another matrix's ids": (
        with_flags(npz(user_ids=OTHERS, user_f=-ROWS, item_f=ROWS), "--rows", "item_f"),
        "the keys could be 'user_ids'",
        "--no-keys",
        NUMBERED,
    ),
    "unnamed arrays": (npz(IDS, ROWS), "the keys could be 'arr_0'", "--keys arr_0", KEYED),
    "too few ids": (npz(ids=[1], rows=ROWS), "have shape (1,)", "--no-keys", NUMBERED),
    "no ids in text": (
        csv(lambda: pd.DataFrame(ROWS), index=False, header=False),
        "the key '0.5' is not an integer",
        "--no-keys",
        NUMBERED,
    ),
    "numbers for names": (
        csv(lambda: pd.DataFrame(ROWS), index=False),
        "could be a row or the numbers of the columns",
        "--header",
        NUMBERED,
    ),
    "a row that counts": (
        text(b"0,1,2\n5,0.5,1"),
        "could be a row or the numbers of the columns",
        "--no-header",
        ([0, 5], [[1, 2], [0.5, 1]]),
    ),
    "integers named as elements": (
        text(b"v0,v1\n5,1\n6,2"),
        "the keys could be 'v0'",
        "--no-keys",
        ([0, 1], [[5, 1], [6, 2]]),
    ),
    "a stray column": (
        csv(lambda: wide().assign(count=OTHERS)),
        "the column 'count' is not named like the others",
        "--rows v0..v2",
        KEYED,
    ),
    "a stray column that is wanted": (
        parquet(lambda: wide().rename(columns={"v2": "bias"})),
        "the column 'bias' is not named like the others",
        "--rows v0..bias",
        KEYED,
    ),
    "a list beside columns": (
        parquet(lambda: wide().assign(genres=[[1, 2]] * 3)),
        "the rows could be 'genres', or the columns",
        "--rows v0..v2",
        KEYED,
    ),
    "titles without a header": (
        unheaded_titles,
        "line 1, column 2: 'Up' is not a number",
        "--rows 'column 3..column 5'",
        KEYED,
    ),
    "commas": (text(b"1;1,250"), "decimals or thousands", "--decimal-comma", ([1], [[1.25]])),
    "text ids": (
        parquet(lambda: listed().assign(movie_id=WORDS)),
        "the key 'SKU-1' is text",
        "--hash-keys",
        hashed(WORDS),
    ),
    "text ids in an array": (
        npz(ids=WORDS, vectors=ROWS),
        "the key 'SKU-1' is text",
        "--hash-keys",
        hashed(WORDS),
    ),
    "words": (gensim(WORDS, binary=True), "is text", "--hash-keys", hashed(WORDS)),
    "ids beyond 64 bits": (
        csv(lambda: listed().assign(movie_id=[1, 2, 2**64])),
        "does not fit in 64 bits",
        "--hash-keys",
        hashed(["1", "2", str(2**64)]),
    ),
    **{
        f"</s> among numbers, binary {binary}": (
            gensim(["</s>", 9, 31], binary=binary),
            "the key '</s>' is text among integers",
            "--skip-text-keys",
            (IDS[1:], ROWS[1:].tolist()),
        )
        for binary in (False, True)
    },
    "ids in another file": (
        lambda: ids_beside("ids.npy", lambda path: np.save(path, IDS)),
        "ids.npy: it has no rows",
        "--keys ids.npy",
        KEYED,
    ),
    "a header over the other file's ids": (
        lambda: [
            *ids_beside("ids.csv", lambda path: pd.Series(WORDS).to_csv(path, index=False)),
            *("--keys", "ids.csv", "--hash-keys"),
        ],
        "it has 4 ids for 3 rows",
        "--header",
        hashed(WORDS),
    ),
    "files of two types": (
        lambda: (
            np.save("a.npy", ROWS[:1].astype("f2"))
            or np.save("b.npy", ROWS[1:])
            or ["a.npy", "b.npy"]
        ),
        "the files hold float16 and float32",
        "--dtype float32",
        NUMBERED,
    ),
    "a name without a format": (
        lambda: listed().to_parquet("t.data") or ["t.data"],
        "the name shows no format",
        "--format parquet",
        KEYED,
    ),
    "parts without keys": (numbered_parts, "'part-2.npy', 'part-10.npy'", "--no-keys", NUMBERED),
    "bytes as weights": (
        saved({"weight": torch.tensor([[1, 255]], dtype=torch.uint8)}),
        "as quantized rows do",
        "--dtype int32",
        ([0], [[1, 255]]),
    ),
    "ids stacked before a matrix": (
        npz(np.column_stack([IDS, ROWS])),
        "the keys could be 'column 1'",
        "--keys 'column 1'",
        KEYED,
    ),
    "ids stacked after a matrix": (
        saved(torch.tensor(np.column_stack([ROWS, IDS]))),
        "the keys could be 'column 4'",
        "--keys 'column 4'",
        KEYED,
    ),
    "ids stacked into a frame": (
        parquet(lambda: pd.DataFrame(np.column_stack([ROWS, IDS]))),
        "the keys could be '3'",
        "--keys 3",
        KEYED,
    ),
    "counts stacked into a matrix": (
        npz(np.column_stack([ROWS, IDS])),
        "the keys could be 'column 4'",
        "--no-keys",
        ([0, 1, 2], np.column_stack([ROWS, IDS]).tolist()),
    ),
    "an array of ids as floats": (
        npz(isbn=np.array(IDS, float), vectors=ROWS),
        "the keys could be 'isbn'",
        "--keys isbn",
        KEYED,
    ),
    "the index of joined frames": (
        parquet(lambda: listed()[["embedding"]].set_axis([0, 1, 0])),
        "starts at 0 again",
        "--no-keys",
        NUMBERED,
    ),
    "labels that repeat": (
        csv(lambda: pd.DataFrame({"label": [1, 1, 2], "v": ROWS.tolist()}), index=False),
        "'label' repeats",
        "--no-keys",
        NUMBERED,
    ),
    "ids that differ by their zeros": (
        text(b"id,v0\n007,1\n8,2\n7,3"),
        "the ids '007', '7' are the same integer",
        "--hash-keys",
        (hashed(["007", "8", "7"])[0], [[1], [2], [3]]),
    ),
    "an index, and columns that do not count": (
        csv(lambda: pd.DataFrame(ROWS, IDS, [5, 6, 7])),
        "could be a row or the numbers of the columns",
        "--header",
        KEYED,
    ),
    "row numbers to hash": (
        with_flags(csv(lambda: pd.DataFrame(ROWS)), "--hash-keys"),
        "'Unnamed: 0' holds row numbers",
        "--keys 'Unnamed: 0'",
        hashed("012"),
    ),
    "decimals for names": (
        text(b"id,0.5 Hz,1.5 Hz\n7,1,2"),
        "could be a header or a damaged row",
        "--header",
        ([7], [[1, 2]]),
    ),
    "a list beside columns, alone": (
        parquet(lambda: wide().assign(genres=[[1, 2]] * 3)),
        "the rows could be 'genres', or the columns",
        "--rows genres",
        (IDS, [[1, 2]] * 3),
    ),
    "a list beside columns, with them": (
        parquet(
            lambda: wide().drop(columns=["v1", "v2"]).assign(v=ROWS[:, 1:].astype(int).tolist())
        ),
        "or for both",
        "--rows v0,v",
        (IDS, np.column_stack([ROWS[:, 0], ROWS[:, 1:].astype(int)]).tolist()),
    ),
    "columns sliced from a frame": (
        parquet(lambda: pd.DataFrame(ROWS, columns=[5, 6, 7])),
        "may be ids, each over its vector",
        "--rows 5..7",
        NUMBERED,
    ),
    "parts that are meant in a shell's order": (
        lambda: numbered_parts() and sorted(map(str, Path("out").iterdir())),
        "in a shell's order",
        "--no-keys",
        ([0, 2, 1], ROWS.tolist()),
    ),
    **{
        f"Parquet named {path}": (
            lambda path=path: listed().to_parquet(path) or [path],
            cause,
            "--format parquet",
            KEYED,
        )
        for path, cause in (("t.csv", "this is not text"), ("t.bin", "no file that torch.save"))
    },
}


@pytest.mark.parametrize("case", FLAGS)
def test_the_flag_that_is_advised_gives_the_right_rows(importer, case):
    write, cause, flag, expected = FLAGS[case]
    words, (option, *value) = write(), shlex.split(flag)
    refusal = importer.refusal(*words)
    assert cause in refusal and option in refusal
    assert option in ("--dtype", "--format") or all(each in refusal for each in value)
    importer.gives(expected, *words, option, *value)


def test_ids_within_the_scale_of_the_elements_get_a_note(importer, capsys):
    np.save("t.npy", np.column_stack([OTHERS, ROWS]))
    assert run([*importer.words, "t.npy", "--dry-run"]) == 0
    assert "give --keys 'column 1'" in capsys.readouterr().out
    importer.gives((OTHERS, ROWS.tolist()), "t.npy", "--keys", "column 1")
