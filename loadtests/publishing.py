"""100 publishes under load: whether any reply mixes two versions, or fails.

python -m loadtests.publishing [PUBLISHES]
"""

import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import grpc
import numpy as np

from embedserve import Client
from embedserve.cluster.local import LocalServer
from embedserve.v1 import rows_pb2, rows_pb2_grpc
from loadtests.report import Report

_LIVE = ("users", "items")
_ROWS, _DIM, _KEYS_PER_READ = 10_000, 16, 16

# Gives the distinct elements of a reply's rows, and its distinct versions.
Read = Callable[[dict[str, list[int]]], tuple[set[float], set[int]]]


class Ranker(threading.Thread):
    def __init__(self, route: str, read: Read) -> None:
        super().__init__(name=route)
        self.done, self._read = threading.Event(), read
        self.seconds: list[float] = []
        self.versions: set[int] = set()
        self.mixed = self.failed = 0

    def run(self) -> None:
        random = np.random.default_rng(0)
        while not self.done.wait(0.001):
            sizes = random.integers(1, _KEYS_PER_READ + 1, len(_LIVE))
            keys = {
                name: random.integers(0, _ROWS, size).tolist()
                for name, size in zip(_LIVE, sizes, strict=True)
            }
            began_s = time.perf_counter()
            try:
                marks, versions = self._read(keys)
            except Exception as error:
                print(self.name, "failed:", error)
                self.failed += 1
            else:
                self.mixed += len(marks) > 1 or len(versions) > 1 or marks == {0}
                self.versions |= versions
            self.seconds.append(time.perf_counter() - began_s)

    def summary(self) -> dict[str, object]:
        counts = {"replies": len(self.seconds), "versions seen": len(self.versions)}
        times = {
            "p99 ms": 1e3 * np.quantile(self.seconds, 0.99),
            "most ms": 1e3 * max(self.seconds),
        }
        return {"route": self.name, **counts, "mixed": self.mixed, "failed": self.failed, **times}


def main() -> int:
    count = int(sys.argv[1]) if sys.argv[1:] else 100
    report = Report("publishing", publishes=count, shards="3, and a follower of 2")
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        primary = stack.enter_context(LocalServer("--shards", "3", "--data-dir", f"{folder}/a"))
        admin = stack.enter_context(Client(primary.address))
        _publish(admin, 1)
        flags = "--follow", primary.address, "--shards", "2", "--data-dir", f"{folder}/b"
        follower = stack.enter_context(LocalServer(*flags))
        rankers = []
        for role, server in (("primary", primary), ("follower", follower)):
            for route, direct in (("direct", True), ("gateway", False)):
                client = stack.enter_context(Client(server.address, direct=direct))
                rankers.append(Ranker(f"{role}, {route}", partial(_read, client)))
            stub = rows_pb2_grpc.RowServiceStub(  # type: ignore[no-untyped-call]
                stack.enter_context(grpc.insecure_channel(server.address))
            )
            rankers.append(Ranker(f"{role}, stock gRPC", partial(_read_by_name, stub)))
        for ranker in rankers:
            ranker.start()
            stack.callback(ranker.join)
            stack.callback(ranker.done.set)
        seconds = [_publish(admin, mark) for mark in range(2, count + 2)]
    report.table("each publish", [{"median ms": 1e3 * np.median(seconds)}])
    report.table(
        "rankers; stock gRPC names tables only, and never retries",
        list(map(Ranker.summary, rankers)),
    )
    report.at_most("replies that mix versions", sum(each.mixed for each in rankers), 0)
    report.at_most("replies that fail", sum(each.failed for each in rankers), 0)
    return report.finish()


def _publish(client: Client, mark: int) -> float:
    """Every element of the new rows is `mark`. Returns the seconds that the publish itself took."""
    staged = {name: f"{name}-next" for name in _LIVE}
    for name in staged.values():
        client.create_table(name, _DIM).set(np.arange(_ROWS), np.full((_ROWS, _DIM), mark))
    began_s = time.perf_counter()
    client.publish("towers", staged)
    return time.perf_counter() - began_s


def _read(client: Client, keys: dict[str, list[int]]) -> tuple[set[float], set[int]]:
    rows, versions = client.get_many(keys, return_version=True)
    return {*np.concatenate(list(rows.values())).ravel().tolist()}, {*versions.values()}


def _read_by_name(
    stub: rows_pb2_grpc.RowServiceStub, keys: dict[str, list[int]]
) -> tuple[set[float], set[int]]:
    reads = [{"table": {"name": name}, "keys": some} for name, some in keys.items()]
    results = stub.Lookup(rows_pb2.LookupRequest(reads=reads), timeout=30).results
    return {x for each in results for x in each.rows}, {each.published_version for each in results}


if __name__ == "__main__":
    sys.exit(main())
