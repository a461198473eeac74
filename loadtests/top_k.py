"""top_k through a server, against torch and faiss's flat index in the caller's own process.

python -m loadtests.top_k [--shards N] [--dtype TYPE]

The peers have one thread and float32 rows, and a shard has one thread. `pip install --group bench`
installs faiss. All take turns, each call has new queries, and results are checked first.
"""

import argparse
import importlib
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch

import embedserve
from embedserve import Client, Table
from embedserve.cluster.local import LocalServer
from embedserve.core.dtypes import Array
from embedserve_kernels.cpu.memory import HugePages
from loadtests.report import Report

ROWS, DIM, K = 500_000, 64, 100
_CALLS = {1: 100, 64: 15}  # by the number of queries in a call
_LOOKING_UP_S = 2.0

# Gives the (queries, K) best row numbers for (queries, DIM) queries.
Route = Callable[[Array], Any]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m loadtests.top_k", description=__doc__)
    parser.add_argument("--shards", type=int, default=1)
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    options = parser.parse_args()
    try:
        faiss = importlib.import_module("faiss")
    except ImportError as error:
        parser.error(f"{error}: run pip install --group bench")
    torch.set_num_threads(1)
    faiss.omp_set_num_threads(1)
    report = Report("top_k", **vars(options), torch=torch.__version__, faiss=faiss.__version__)
    random = np.random.default_rng(0)
    drawn = torch.from_numpy(random.standard_normal((ROWS, DIM), np.float32))
    rows = drawn.to(getattr(torch, options.dtype)).float()
    index = faiss.IndexFlatIP(DIM)
    index.add(rows.numpy())
    with (
        LocalServer("--in-memory", "--shards", str(options.shards)) as server,
        Client(server.address, timeout_s=120) as client,
        embedserve.open(shards=options.shards, timeout_s=120) as local,
    ):
        served, opened = (
            each.create_table("items", DIM, options.dtype) for each in (client, local)
        )
        for table in (served, opened):
            table.set(np.arange(ROWS), rows)
        routes: dict[str, Route] = {
            "server": lambda queries: served.top_k(queries, K)[0],
            "open()": lambda queries: opened.top_k(queries, K)[0],
            "faiss": lambda queries: index.search(queries, K)[1],
            **_torch_routes(rows),
        }
        for count, calls in _CALLS.items():
            draw = partial(_queries, random, count)
            _check(routes, rows.numpy(), draw())
            _compare(report, count, _race(routes, draw, calls))
        report.table("a lookup of 128 keys, one after another", _lookups(served, random))
    return report.finish()


def _queries(random: np.random.Generator, count: int) -> Array:
    return random.standard_normal((count, DIM), np.float32)


def _torch_routes(rows: torch.Tensor) -> dict[str, Route]:
    """torch gets the best of either order of the product, on ordinary and on huge pages."""
    huge = torch.from_numpy(HugePages(rows.nbytes).array)[: rows.nbytes].view(torch.float32)
    huge = huge.view_as(rows).copy_(rows)

    def queries_first(matrix: torch.Tensor, queries: Array) -> Any:
        return torch.topk(torch.from_numpy(queries) @ matrix.T, K).indices

    def rows_first(matrix: torch.Tensor, queries: Array) -> Any:
        return torch.topk((matrix @ torch.from_numpy(queries).T).T, K).indices

    return {
        f"torch, {product.__name__.replace('_', ' ')}{pages}": partial(product, matrix)
        for product in (queries_first, rows_first)
        for pages, matrix in (("", rows), (", huge pages", huge))
    }


def _check(routes: Mapping[str, Route], rows: Array, queries: Array) -> None:
    """By the scores of what each returns, since rounding may swap two that are nearly equal."""
    exact = queries.astype(np.float64) @ rows.T.astype(np.float64)
    expected = -np.sort(np.partition(-exact, K)[:, :K])
    for name, route in routes.items():
        found = np.take_along_axis(exact, np.asarray(route(queries)), 1)
        np.testing.assert_allclose(found, expected, rtol=1e-5, err_msg=name)


def _race(routes: Mapping[str, Route], draw: Callable[[], Array], calls: int) -> dict[str, float]:
    """Median milliseconds per call."""
    times: dict[str, list[float]] = {name: [] for name in routes}
    for _ in range(calls):
        for name, route in routes.items():
            times[name].append(_milliseconds(partial(route, draw())))
    return {name: statistics.median(taken) for name, taken in times.items()}


def _compare(report: Report, count: int, times_ms: Mapping[str, float]) -> None:
    torch_ms = min(ms for name, ms in times_ms.items() if name.startswith("torch"))
    title = (
        f"the best {K} of {ROWS:,} rows of {DIM}, for {count} quer{'y' if count == 1 else 'ies'}"
    )
    report.table(
        title,
        [
            {"by": name, "ms": ms, "times torch's best": torch_ms / ms}
            for name, ms in times_ms.items()
        ],
    )
    if count == 1:
        report.at_least(
            "one query through the server, times torch", torch_ms / times_ms["server"], 1
        )


def _lookups(table: Table, random: np.random.Generator) -> list[dict[str, object]]:
    """What another caller sees while searches of 64 queries follow one another."""
    queries, results = random.standard_normal((64, DIM), np.float32), []

    def search_until(end_s: float) -> int:
        calls = 0
        while time.perf_counter() < end_s:
            table.top_k(queries, K)
            calls += 1
        return calls

    for is_searched in (False, True):
        end_s, times_ms = time.perf_counter() + _LOOKING_UP_S, []
        with ThreadPoolExecutor(1) as pool:
            searches = pool.submit(search_until, end_s if is_searched else 0)
            while time.perf_counter() < end_s:
                times_ms.append(_milliseconds(partial(table.get, random.integers(ROWS, size=128))))
        p50, p99 = np.percentile(times_ms, [50, 99]).tolist()
        results.append(
            {"searches": searches.result(), "lookups": len(times_ms), "p50 ms": p50, "p99 ms": p99}
        )
    return results


def _milliseconds(call: Callable[[], object]) -> float:
    began_s = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - began_s)


if __name__ == "__main__":
    sys.exit(main())
