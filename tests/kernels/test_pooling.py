import numpy as np
import pytest
import torch
from torch.nn.functional import embedding_bag

from embedserve_kernels import pool_rows
from embedserve_kernels.arguments import FLOATS
from embedserve_kernels.cpu import threads

OFFSETS = torch.tensor([0, 0, 1, 9, 9, 150, 200])


def lookup(width, dtype=torch.float32):
    torch.manual_seed(width)
    return torch.randn(50, width).to(dtype), torch.randint(50, (200,)), torch.randn(200)


@pytest.mark.parametrize("include_last_offset", [False, True])
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_it_is_embedding_bag(mode, weighted, index_type, include_last_offset):
    source, indices, weights = lookup(20)
    indices, offsets = indices.to(index_type), OFFSETS.to(index_type)
    weights = weights if weighted else None
    options = {"mode": mode, "include_last_offset": include_last_offset}
    torch.testing.assert_close(
        pool_rows(source, indices, offsets, weights=weights, **options),
        embedding_bag(indices, source, offsets, per_sample_weights=weights, **options),
    )


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_width_has_the_bits_of_a_sum_in_order(monkeypatch, dtype, parts):
    monkeypatch.setattr(threads, "count_parts", lambda _: parts)
    bags = np.repeat(np.arange(6), OFFSETS.diff())
    for width in [*range(70), 127, 128, 129, 1000]:
        source, indices, weights = lookup(width, dtype)
        expected = np.zeros((7, width), np.float32)
        np.add.at(expected, bags, (weights[:, None] * source[indices].float()).numpy())
        guarded = torch.full((9, width), torch.nan)
        pool_rows(source, indices, OFFSETS, weights=weights, out=guarded[1:-1])
        assert guarded[1:-1].numpy().tobytes() == expected.tobytes()
        assert guarded[[0, -1]].isnan().all()


def test_nothing_to_pool():
    none = torch.zeros(0, dtype=torch.int64)
    assert pool_rows(torch.ones(0, 3), none, none).shape == (0, 3)
    assert pool_rows(torch.ones(0, 3), none, torch.tensor([0]), mode="mean").tolist() == [[0] * 3]


def test_strided_and_overlapping_tensors():
    source, indices, weights = lookup(12)
    source, indices, weights = source[:, ::2], indices[::2], weights[::2]
    offsets = torch.arange(100)[::2]
    expected = embedding_bag(indices, source, offsets, mode="sum", per_sample_weights=weights)
    for table in (source.contiguous(), source):
        assert pool_rows(table, indices, offsets, weights=weights, out=table) is table
        torch.testing.assert_close(table, expected)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"source": torch.ones(4, 2).int()}, TypeError, "source must be torch.float32 or"),
        ({"source": torch.ones(4)}, ValueError, "source must be 2-D"),
        ({"indices": torch.tensor([0, 4, 1])}, IndexError, r"indices\[1\] is 4"),
        ({"offsets": [0, 2]}, TypeError, "offsets must be a torch tensor"),
        ({"offsets": torch.zeros(2)}, TypeError, "offsets must be torch.int32 or"),
        ({"offsets": torch.zeros(0).long()}, ValueError, "start with 0, but is empty"),
        ({"offsets": torch.tensor([1, 2])}, ValueError, "start with 0, got 1"),
        ({"offsets": torch.tensor([0, 2, 1])}, ValueError, r"offsets\[2\] is 1, less than 2"),
        ({"offsets": torch.tensor([0, 4])}, ValueError, "at most the number of indices, 3, got 4"),
        ({"include_last_offset": True}, ValueError, "exactly the number of indices, 3, got 2"),
        ({"mode": "max"}, ValueError, "mode must be 'sum' or 'mean'"),
        ({"mode": "mean", "weights": torch.ones(3)}, ValueError, "weights need mode='sum'"),
        ({"weights": torch.ones(2)}, ValueError, r"weights must have shape \(3,\)"),
        ({"weights": torch.ones(3).half()}, TypeError, "weights must be torch.float32"),
        ({"out": torch.ones(3, 2)}, ValueError, r"out must have shape \(2, 2\)"),
        ({"out": torch.ones(2, 2).half()}, TypeError, "out must be torch.float32"),
    ],
)
def test_bad_input_is_named(change, error, words):
    good = {"source": torch.ones(4, 2), "indices": torch.arange(3), "offsets": torch.tensor([0, 2])}
    with pytest.raises(error, match=words):
        pool_rows(**good | change)
