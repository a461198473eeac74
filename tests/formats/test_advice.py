"""Each refusal names its cause, and doing what it says gives the right rows."""

import re
import runpy
import shlex
import struct
import sys
import types
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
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
    spark_folder,
    wide,
    word_vectors,
)

TENSOR = torch.tensor(ROWS)
OTHERS = [4, 5, 6]


class Importer:
    """The command, on the client in this process."""

    def __init__(self, words, client, name, capsys):
        self.words, self.client, self.name, self.capsys = words, client, name, capsys

    def refusal(self, *words):
        assert run([*self.words, *words]) == 1
        assert self.name not in [table.name for table in self.client.list_tables()]
        return self.capsys.readouterr().err

    def gives(self, expected, *words):
        assert (run([*self.words, *words]), self.capsys.readouterr().err) == (0, "")
        table = self.client.table(self.name)
        assert (table.count(), table.get(expected[0]).tolist()) == (len(expected[0]), expected[1])
        table.drop()


@pytest.fixture
def importer(client, name, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("embedserve.cli.options.Client", lambda *_, **__: nullcontext(client))
    return Importer(["import", name], client, name, capsys)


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
    "bytes": (
        saved(torch.tensor([[1, 255]], dtype=torch.uint8)),
        "as quantized rows do",
        "--dtype int32",
        ([0], [[1, 255]]),
    ),
}


@pytest.mark.parametrize("case", FLAGS)
def test_the_flag_that_is_advised_gives_the_right_rows(importer, case):
    write, cause, flag, expected = FLAGS[case]
    words, (option, *value) = write(), shlex.split(flag)
    refusal = importer.refusal(*words)
    assert cause in refusal and option in refusal
    assert option == "--dtype" or all(each in refusal for each in value)
    importer.gives(expected, *words, option, *value)


def printed(vectors):
    return csv(lambda: listed().assign(embedding=list(vectors)))


def filtered_by_arrow(name="movie_id"):
    listed()[["embedding"]].set_axis(pd.RangeIndex(1, 4, name=name)).to_parquet("t.parquet")
    pq.write_table(pq.read_table("t.parquet")[1:], "t.parquet")
    return ["t.parquet"]


def hashing(write):
    return with_flags(write, "--hash-keys")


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


def test_a_state_dict_from_an_npu(importer, monkeypatch):
    """torch_npu pickles a tensor as a call of its own function, for which a stand-in serves."""
    module = types.ModuleType("torch_npu")
    module.rebuild = lambda: None
    module.rebuild.__module__, module.rebuild.__qualname__ = "torch_npu", "rebuild"

    class OnNpu:
        def __reduce__(self):
            return module.rebuild, ()

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch_npu", module)
        torch.save({"weight": OnNpu()}, "t.pt")
    assert re.search(r"saved on an NPU.*tensor\.cpu\(\)", importer.refusal("t.pt"))
    importer.gives(NUMBERED, *saved({"weight": TENSOR.cpu()})())


@pytest.mark.filterwarnings("ignore")
def test_the_command_that_converts_a_distributed_checkpoint(importer, monkeypatch):
    torch.distributed.checkpoint.save({"weight": TENSOR}, checkpoint_id="step 5")
    _, _, module, *arguments = shlex.split(importer.refusal("step 5").split("`")[1])
    monkeypatch.setattr(sys, "argv", [module, *arguments])
    runpy.run_module(module, run_name="__main__")
    importer.gives(NUMBERED, "model.pt")


def test_an_unsafe_torch_loads_only_a_trusted_file(importer, monkeypatch):
    torch.save(TENSOR, "t.pt")
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", lambda *_, **__: pytest.fail("it was loaded"))
        assert re.search("CVE-2026-24747.*--trust-file", importer.refusal("t.pt"))
    importer.gives(NUMBERED, "t.pt", "--trust-file")
    monkeypatch.setattr(torch, "__version__", "2.10.0")
    importer.gives(NUMBERED, "t.pt")


def test_a_matrix_whose_first_column_is_its_ids(importer, capsys):
    np.save("t.npy", np.column_stack([IDS, ROWS]))
    assert run([*importer.words, "t.npy", "--dry-run"]) == 0
    assert "give --keys 'column 1'" in capsys.readouterr().out
    importer.gives(KEYED, "t.npy", "--keys", "column 1")


def test_ids_that_were_stacked_into_a_frame(importer, capsys):
    pd.DataFrame(np.column_stack([ROWS, IDS])).to_parquet("t.parquet")
    assert run([*importer.words, "t.parquet", "--dry-run"]) == 0
    assert "give --keys 3" in capsys.readouterr().out
    importer.gives(KEYED, "t.parquet", "--keys", "3")


def test_signed_bytes_without_scales_are_numbers(importer):
    importer.gives(([0], [[1, -2]]), *saved(torch.tensor([[1, -2]], dtype=torch.int8))())
