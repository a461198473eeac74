"""Calls of every public operator, to be made with one argument at a time as a negated view."""

import pytest
import torch

import embedserve_kernels as kernels

TABLE, VALUES = torch.arange(1.0, 33).view(4, 8), torch.arange(3.0, 19).view(2, 8)
INDICES, WEIGHTS = torch.tensor([3, 1]), torch.tensor([2.0, 3])
UPDATE = {"target": TABLE, "indices": INDICES, "values": VALUES}
ELEMENTS = INDICES[:, None].repeat(1, 8)
CALLS = {
    "index_add_": UPDATE,
    "index_reduce_": UPDATE | {"reduce": "max"},
    "scatter_rows_": UPDATE,
    "scatter_elements_": UPDATE | {"indices": ELEMENTS},
    "scatter_nd_add_": UPDATE | {"indices": INDICES[:, None]},
    "masked_scatter_": {"target": TABLE, "mask": TABLE % 3 == 0, "source": VALUES},
    "gather_rows": {"source": TABLE, "indices": INDICES, "out": VALUES},
    "gather_elements": {"source": TABLE, "indices": ELEMENTS, "out": VALUES},
    "gather_matmul_scatter": {"a": TABLE, "b": torch.eye(8), "indices": INDICES, "out": TABLE},
    "pool_rows": {
        "source": TABLE,
        "indices": INDICES,
        "offsets": torch.tensor([0, 1]),
        "weights": WEIGHTS,
        "out": VALUES,
    },
    "apply_gradients_": {
        "target": TABLE,
        "state": TABLE,
        "indices": INDICES,
        "gradients": VALUES,
        "rule": kernels.Rule("adagrad", lr=0.5),
        "sources": torch.tensor([1, 0]),
        "scales": WEIGHTS,
    },
}
every_argument = pytest.mark.parametrize(
    ("operator", "argument"),
    [
        (operator, name)
        for operator, arguments in CALLS.items()
        for name, given in arguments.items()
        if torch.is_tensor(given) and given.dtype != torch.bool
    ],
)


def check_negated(operator, argument):
    """The view has the same elements, and its memory their negatives."""
    expected, got = (
        {name: x.clone() if torch.is_tensor(x) else x for name, x in CALLS[operator].items()}
        for _ in range(2)
    )
    got[argument] = torch._neg_view(-got[argument])
    for arguments in (expected, got):
        getattr(kernels, operator)(**arguments)
    for name, tensor in expected.items():
        assert not torch.is_tensor(tensor) or torch.equal(got[name], tensor), name
