"""`pool_rows` and row-wise Adagrad, against FBGEMM and torch."""

import itertools
from collections.abc import Callable, Sequence
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

import embedserve_kernels as kernels
from loadtests.kernels import fbgemm
from loadtests.kernels.rig import TABLE_BYTES, Rig, Route, short
from loadtests.kernels.rows import BATCH, Routes
from loadtests.report import Report

BAG = 16
POOLED_KEYS = 2048 * BAG
DTYPES = (torch.float32, torch.float16)  # FBGEMM's tables have no bfloat16
RULE = kernels.Rule("rowwise_adagrad", lr=0.05)


def _pool_rows(rig: Rig, table: Tensor, sample: Tensor, form: str) -> Routes:
    offsets, peer = torch.arange(0, len(sample) + 1, BAG), fbgemm.Table(table)
    weights = rig.numbers(torch.float32, len(sample)) if form == "weighted" else None
    narrowed = None if weights is None else weights.to(table.dtype)

    def ours(keys: Tensor) -> Tensor:
        return kernels.pool_rows(table, keys, offsets, weights=weights, include_last_offset=True)

    def unchecked(keys: Tensor) -> Tensor:
        out = torch.empty(len(keys) // BAG, table.shape[1])
        kernels.backend_for(table.device).pool_rows(table, keys, offsets, out, weights=weights)
        return out

    theirs: dict[str, Route] = {
        "fbgemm": lambda keys: peer.pool(keys, offsets, weights),
        "torch": lambda keys: embedding_bag(
            keys, table, offsets, mode="sum", per_sample_weights=narrowed, include_last_offset=True
        ),
    }
    for name, route in theirs.items():
        # torch's weights and sums have the table's type.
        error = 4 * BAG * torch.finfo(table.dtype if name == "torch" else torch.float32).eps
        torch.testing.assert_close(
            ours(sample), route(sample), rtol=0, atol=error, check_dtype=False
        )
    torch.testing.assert_close(unchecked(sample), ours(sample), rtol=0, atol=0)
    return {"ours": ours, "unchecked": unchecked}, theirs


def _rowwise_adagrad(rig: Rig, table: Tensor, sample: Tensor, form: str) -> Routes:
    bag = BAG if form == "a bag" else 1
    offsets = torch.arange(0, len(sample) + 1, bag)
    narrow_offsets = offsets.int()
    sources = torch.arange(len(sample)) // bag if bag > 1 else None
    gradients = rig.numbers(torch.float32, len(sample) // bag, table.shape[1])
    state = rig.table("state", torch.float32, len(table), 1).fill_(1)
    peer, lr, backend = fbgemm.Table(table), torch.tensor(RULE.lr), kernels.backend_for(rig.device)

    def ours(keys: Tensor) -> None:
        kernels.apply_gradients_(table, state, keys, gradients, RULE, sources=sources)

    def unchecked(keys: Tensor) -> None:
        backend.apply_gradients_(table, state, keys, gradients, RULE, sources=sources)

    def theirs(keys: Tensor) -> None:
        peer.rowwise_adagrad(state, keys, offsets, gradients, lr, RULE.eps)

    def theirs_narrow(keys: Tensor) -> None:
        peer.rowwise_adagrad(state, keys.int(), narrow_offsets, gradients, lr, RULE.eps)

    before, results = (table[sample], state[sample]), []
    for route in (ours, theirs, theirs_narrow):
        route(sample)
        results.append((table[sample], state[sample]))
        table[sample], state[sample] = before
    torch.testing.assert_close(results[1:], [results[0]] * 2)
    return {"ours": ours, "unchecked": unchecked}, {"fbgemm": theirs, "fbgemm int32": theirs_narrow}


# How to check an operator and list its routes; keys a call; its forms; the speed-up to reach.
OPERATORS: dict[
    str, tuple[Callable[[Rig, Tensor, Tensor, str], Routes], int, Sequence[str], float]
] = {
    "pool_rows": (_pool_rows, POOLED_KEYS, ("plain", "weighted"), 1.0),
    "rowwise_adagrad": (_rowwise_adagrad, BATCH, ("a key", "a bag"), 1.3),
}


def run(rig: Rig, report: Report, operator: str, dims: Sequence[int], label: str) -> None:
    _, _, forms, target = OPERATORS[operator]
    shapes = itertools.product(DTYPES, forms, dims, ("uniform", "zipf"))
    rows = [_measure(rig, operator, *shape) for shape in shapes]
    report.table(f"{operator}, {label}: ns per key", rows)
    if torch.get_num_threads() > 1:
        return
    for dtype, pattern in itertools.product(map(short, DTYPES), ("uniform", "zipf")):
        chosen = [row for row in rows if (row["dtype"], row["keys"]) == (dtype, pattern)]
        for route in (name for name in ("ours", "unchecked") if name in rows[0]):
            speed_up = geometric_mean(row["speed-up"] * row["ours"] / row[route] for row in chosen)
            report.at_least(f"{operator}, {dtype}, {pattern}, {route}: speed-up", speed_up, target)


def _measure(
    rig: Rig, operator: str, dtype: torch.dtype, form: str, dim: int, pattern: str
) -> dict[str, Any]:
    prepare, count, _, _ = OPERATORS[operator]
    table = rig.table("rows", dtype, TABLE_BYTES // (dim * dtype.itemsize), dim)

    def draw() -> Tensor:
        return rig.keys(pattern, len(table), count)

    seconds, best = rig.race(*prepare(rig, table, draw(), form), draw)
    return {
        "dtype": short(dtype),
        "form": form,
        "dim": dim,
        "keys": pattern,
        **{name: call_s / count * 1e9 for name, call_s in seconds.items()},
        "speed-up": seconds[best] / seconds["ours"],
    }
