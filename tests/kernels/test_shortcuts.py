"""A shortcut gives the general path's bytes, and declines all that the general path refuses."""

import itertools
from unittest import mock

import pytest
import torch

import embedserve_kernels as kernels
from embedserve_kernels.cpu import CpuBackend, shortcuts

_random = torch.Generator().manual_seed(0)
TABLE, OUT, VALUES, SQUARE = (torch.randn(rows, 20, generator=_random) for rows in (6, 6, 4, 20))
INDICES, WEIGHTS = torch.tensor([5, 0, 5, 2]), torch.tensor([0.3, 1, -2, 7])
BAGS = {"source": TABLE, "indices": INDICES, "offsets": torch.tensor([0, 1, 4])}
STEP = {"target": TABLE, "state": OUT.abs(), "indices": INDICES, "gradients": VALUES}
STEP["rule"] = kernels.Rule("adagrad", lr=0.1)
CALLS = [
    ("index_add_", {"target": TABLE, "indices": INDICES, "values": VALUES, "alpha": 0.3, "dim": 0}),
    ("index_add_", {"target": TABLE.half(), "indices": INDICES, "values": VALUES}),
    ("gather_matmul_scatter", {"a": TABLE, "b": SQUARE, "indices": INDICES, "out": OUT}),
    ("apply_gradients_", STEP),
    ("apply_gradients_", STEP | {"gradients": VALUES[:3], "sources": torch.tensor([0, 2, 1, 2])}),
    ("pool_rows", BAGS),
    ("pool_rows", BAGS | {"weights": WEIGHTS, "include_last_offset": True}),
]
CHANGES = {
    "nothing": lambda x: x,
    "float16": lambda x: x.half(),
    "int32": lambda x: x.int(),
    "one more": lambda x: x + 1,
    "one less": lambda x: x - 1,
    "backwards": lambda x: x.flip(0),
    "a row short": lambda x: x[:-1],
    "a column short": lambda x: x[..., :-1].clone(),
    "empty": lambda x: x[:0],
    "one more dimension": lambda x: x[..., None],
    "one less dimension": lambda x: x[0],
    "strided": lambda x: torch.stack([x, x + 1], -1)[..., 0],
    "sparse": lambda x: x.to_sparse(),
    "meta": lambda x: x.to("meta"),
    "a parameter": lambda x: torch.nn.Parameter(x, x.is_floating_point()),
    "a list": lambda x: x.tolist(),
}
every_call = pytest.mark.parametrize(("operator", "arguments"), CALLS)


def copied(arguments):
    return {name: x.clone() if torch.is_tensor(x) else x for name, x in arguments.items()}


def outcome(operator, arguments):
    try:
        result = getattr(kernels, operator)(**arguments)
    except (IndexError, TypeError, ValueError) as error:
        return repr(error)
    return repr((result.dtype, result.tolist(), arguments.get("state", result).tolist()))


@every_call
def test_a_usual_call_takes_it(operator, arguments):
    with mock.patch.object(CpuBackend, operator, side_effect=AssertionError):
        getattr(kernels, operator)(**copied(arguments))


@every_call
def test_no_argument_tells_the_two_paths_apart(operator, arguments):
    names = [name for name, given in arguments.items() if torch.is_tensor(given)]
    for name, (what, change) in itertools.product(names, CHANGES.items()):
        first, second = (copied(arguments) | {name: change(arguments[name].clone())} for _ in "12")
        with mock.patch.object(shortcuts, "_addresses", return_value=None):
            expected = outcome(operator, first)
        assert outcome(operator, second) == expected, f"{name}: {what}"


def test_autograd_notices_a_product_written_over_what_it_saved():
    out = torch.ones(6, 20, requires_grad=True)
    loss = (out * out).sum()
    with torch.no_grad():
        kernels.gather_matmul_scatter(TABLE, SQUARE, INDICES, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
