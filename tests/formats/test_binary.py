"""Files that other programs wrote, read a row or two at a time."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import torch

from embedserve import InvalidArgument

pytestmark = pytest.mark.usefixtures("small_chunks")

KEYS = np.array([2**64 - 1, 2**53 + 1, 0, 5, 9], np.uint64)
ROWS = np.arange(15, dtype=np.float32).reshape(5, 3)
KEYED = KEYS.view(np.int64).tolist(), ROWS.tolist()
NUMBERED = list(range(5)), ROWS.tolist()
TENSOR = torch.tensor(ROWS)


def npy(array):
    np.save("t.npy", array)
    return "t.npy"


def npz(**arrays):
    np.savez_compressed("t.npz", **arrays)
    return "t.npz"


def tensors(**arrays):
    safetensors.numpy.save_file(arrays, "t.safetensors")
    return "t.safetensors"


def parquet(**columns):
    pq.write_table(pa.table(columns), "t.parquet", row_group_size=3)
    return "t.parquet"


def checkpoint(saved, **options):
    torch.save(saved, "t.pt", **options)
    return "t.pt"


def cut_short(path):
    Path(path).write_bytes(Path(path).read_bytes()[:-20])
    return path


def edited(path, old, new):
    Path(path).write_bytes(Path(path).read_bytes().replace(old, new))
    return path


def long_npz():
    """Stored, and longer than what zipfile reads ahead."""
    np.savez("t.npz", rows=np.arange(4096, dtype=np.float32).reshape(4, -1))
    return "t.npz"


GOOD = {
    "matrix": (lambda: npy(ROWS), NUMBERED),
    "big-endian doubles": (lambda: npy(ROWS.astype(">f8")), NUMBERED),
    "fortran order": (lambda: npz(item_ids=KEYS, vectors=np.asfortranarray(ROWS)), KEYED),
    "safetensors": (lambda: tensors(ids=KEYS, weight=ROWS.astype(np.float16)), KEYED),
    "lists": (lambda: parquet(title=list("abcde"), vector=ROWS.tolist(), itemId=KEYS), KEYED),
    "text keys": (lambda: parquet(id=KEYS.astype(str), vector=ROWS.tolist()), KEYED),
    "columns": (lambda: parquet(item=KEYS, e10=ROWS[:, 2], e1=ROWS[:, 0], e2=ROWS[:, 1]), KEYED),
    "only floats": (lambda: parquet(x=ROWS[:, 0], y=ROWS[:, 1], z=ROWS[:, 2]), NUMBERED),
    "state dict": (lambda: checkpoint({"w": TENSOR.bfloat16(), "b": TENSOR[:, 0]}), NUMBERED),
    "parameter": (lambda: checkpoint(torch.nn.Parameter(TENSOR.T.contiguous().T)), NUMBERED),
    "old torch": (lambda: checkpoint(TENSOR, _use_new_zipfile_serialization=False), NUMBERED),
}

BAD = {
    "row 4: values[0] is inf": lambda: npy(np.where(ROWS == 12, np.inf, ROWS)),
    "cut short: it has 3 of 5 rows": lambda: cut_short(npy(ROWS)),
    "impossible shape (-5, 3)": lambda: edited(npy(ROWS), b"(5, 3), ", b"(-5, 3),"),
    "Bad CRC-32": lambda: edited(long_npz(), np.float32(4095).tobytes(), bytes(4)),
    "'state' must be floats of 16 to 64 bits, or integers; got BOOL": lambda: tensors(
        rows=ROWS, state=ROWS > 0
    ),
    "no array has the shape (rows, dim)": lambda: npy(KEYS),
    "got complex64": lambda: npy(ROWS.astype(np.complex64)),
    "is a float64, which loses digits": lambda: npz(keys=KEYS.astype(float), rows=ROWS),
    "the key 'a' is text": lambda: npz(keys=list("abcde"), rows=ROWS),
    "have shape (4,), and 'rows' has (5, 3)": lambda: npz(keys=KEYS[1:], rows=ROWS),
    "'item_ids', have shape (4,)": lambda: npz(item_ids=KEYS[1:], rows=ROWS),
    "the keys could be 'arr_0'": lambda: npz(arr_0=KEYS, arr_1=ROWS),
    "t.npz: cannot be read": lambda: cut_short(npz(rows=ROWS)),
    "the rows could be 'a', 'b'": lambda: tensors(a=ROWS, b=ROWS),
    "t.safetensors: cannot be read": lambda: cut_short(tensors(rows=ROWS)),
    "row 3: the key is missing": lambda: parquet(key=[1, 2, 3, None], row=[[1.0]] * 4),
    "row 1: the key 'cat' is text": lambda: parquet(key=["1", "cat"], row=[[1.0]] * 2),
    "float32, which loses digits": lambda: parquet(key=np.float32([2**24]), row=[[1.0]]),
    "row 1: 'row' has 1 elements, not 2": lambda: parquet(row=[[1, 2], [3], [4, 5, 6]]),
    "row 1: 'row' has a null element": lambda: parquet(row=[[1, 2], [3, None]]),
    "t.parquet: cannot be read": lambda: cut_short(parquet(row=[[1]])),
    "got sparse_coo": lambda: checkpoint(TENSOR.to_sparse()),
}


@pytest.mark.parametrize("kind", GOOD)
def test_it_is_read(read, kind):
    write, expected = GOOD[kind]
    assert read(write()) == expected


@pytest.mark.parametrize("cause", BAD)
def test_a_fault_is_named(read, cause):
    with pytest.raises(InvalidArgument) as refusal:
        read(BAD[cause]())
    assert cause in str(refusal.value)


def test_a_tensor_is_chosen_by_name(read):
    path = checkpoint({"step": 3, "model": {"users.weight": -TENSOR, "items.weight": TENSOR}})
    assert read(path, rows="model.items.weight") == NUMBERED
    with pytest.raises(InvalidArgument, match=r"there are 'model\.users\.weight'"):
        read(path, rows="users")


def test_numbering_goes_on_from_file_to_file(read):
    assert read(npy(ROWS[:3]), npz(rows=ROWS[3:])) == NUMBERED


class Trace:
    """Leaves a file behind if it is unpickled."""

    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    "write",
    [
        lambda: checkpoint({"w": TENSOR, "extra": Trace()}),
        lambda: npy(np.array([[Trace()]])),
        lambda: npz(keys=np.array([Trace()] * 5), rows=ROWS),
    ],
)
def test_objects_are_never_unpickled(read, write):
    with pytest.raises(InvalidArgument, match="pickled"):
        read(write())
    assert not Path("unpickled").exists()
