"""Large calls on two threads against one."""

from functools import partial
from statistics import geometric_mean

import torch

import embedserve_kernels as kernels
from loadtests.kernels import limits
from loadtests.kernels.recommender import BAG, RULE
from loadtests.kernels.rig import LARGE_BATCH, TABLE_BYTES, Rig, Route
from loadtests.report import Report

DIM = 64


def run(rig: Rig, report: Report) -> None:
    height = TABLE_BYTES // (4 * DIM)
    table, out = (rig.table(name, torch.float32, height, DIM) for name in ("rows", "out"))
    halves = rig.table("a", torch.float16, height, DIM)
    state = rig.table("state", torch.float32, height, 1).fill_(1)
    values, b = rig.numbers(torch.float32, LARGE_BATCH, DIM), rig.numbers(torch.float32, DIM, DIM)
    found, offsets = torch.empty_like(values), torch.arange(0, LARGE_BATCH, BAG)
    routes: dict[str, Route] = {
        "index_add_": lambda keys: kernels.index_add_(table, keys, values),
        "index_add_ to float16": lambda keys: kernels.index_add_(halves, keys, values),
        "scatter_rows_": lambda keys: kernels.scatter_rows_(table, keys, values),
        "gather_rows": lambda keys: kernels.gather_rows(table, keys, out=found),
        "pool_rows": lambda keys: kernels.pool_rows(table, keys, offsets),
        "row-wise Adagrad": lambda keys: kernels.apply_gradients_(table, state, keys, values, RULE),
        "gather_matmul_scatter": partial(kernels.gather_matmul_scatter, table, b, out=out),
    }
    bare = limits.visits(table, updates=True)
    draw = partial(rig.keys, "uniform", height, LARGE_BATCH)
    one, two = rig.race_threads(routes | bare, draw, (1, 2)).values()
    times = {name: (one[name], two[name]) for name in routes}
    speed_up = geometric_mean(one_s / two_s for one_s, two_s in times.values())
    times["the limit for updates"] = (limits.fastest(one), limits.fastest(two))
    report.table(
        f"{LARGE_BATCH:,} rows of {DIM}: ms per call",
        [
            {"call": name, "one": 1e3 * one_s, "two": 1e3 * two_s, "speed-up": one_s / two_s}
            for name, (one_s, two_s) in times.items()
        ],
    )
    report.at_least("large calls on two threads: speed-up", speed_up, 1.6)
