"""Each kind of request at its worst shape, at the default limits, while another caller reads.

python -m loadtests.worst_requests [WORDS]

With WORDS it sends only the requests whose port or name has them. Memory is the peak of the
gateway and of the first of two shards, over what each held at the start. It needs Linux and 6 GiB.
"""

import multiprocessing
import re
import sys
import time
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from embedserve import Client
from embedserve.cluster.local import LocalServer
from embedserve.core.hashing import shard_of
from embedserve.core.limits import MIB, Limits
from embedserve.v1 import cluster_pb2, rows_pb2
from embedserve.wire.addresses import CHANNEL_OPTIONS, PATHS
from embedserve.wire.messages.errors import decode_error
from embedserve.wire.messages.payload import parse
from loadtests.report import Report
from loadtests.worst_requests.bystander import read_meanwhile
from loadtests.worst_requests.shapes import Shape, create_tables, shapes

_KEYS = np.arange(200_000)
_OF_FIRST_SHARD = _KEYS[shard_of(_KEYS, 2) == 0]
_METHODS = {"shard": ("Push", "Lookup", "Contains", "Scan"), "stream port": ("Push", "Lookup")}
_LONGEST_WAIT_MS, _TIMEOUT_S = 250, 600


def outcome_of(channel: grpc.Channel, shape: Shape, message: bytes, streamed: bool) -> str:
    try:
        if not streamed:
            call: Any = channel.unary_unary(PATHS[shape.method])
            call(message, timeout=_TIMEOUT_S)
            return "OK"
        call = channel.stream_stream(PATHS[f"{shape.method}Stream"])
        for reply in call(iter([message]), timeout=_TIMEOUT_S):
            if (error := parse(rows_pb2.PushResponse, reply)[0].error).code:
                return decode_error(error).status_name
    except grpc.RpcError as failure:
        return str(failure.code().name)
    return "OK"


def resident_mib(pid: int, field: str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024


def measure(
    server: LocalServer, port: str, address: str, idle_mib: dict[int, float], words: str
) -> list[dict[str, Any]]:
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    arguments = server.address, port != "gateway", _OF_FIRST_SHARD[:1], theirs
    other = context.Process(target=read_meanwhile, args=arguments, daemon=True)
    other.start()
    theirs.close()
    pipe.recv()
    rows = []
    with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel:
        for shape in shapes(_KEYS if port == "gateway" else _OF_FIRST_SHARD):
            if shape.method not in _METHODS.get(port, [shape.method]):
                continue
            if words not in f"{port} {shape.name}":
                continue
            message = shape.build()
            for pid in idle_mib:
                Path(f"/proc/{pid}/clear_refs").write_text("5")  # forgets the peak so far
            pipe.send(True)
            began_s = time.perf_counter()
            outcome = outcome_of(channel, shape, message, streamed=port == "stream port")
            seconds = time.perf_counter() - began_s
            pipe.send(True)
            gateway, shard = (resident_mib(pid, "VmHWM") - idle for pid, idle in idle_mib.items())
            rows.append(
                {
                    "request": shape.name,
                    "MiB": len(message) / MIB,
                    "outcome": outcome if outcome == shape.outcome else f"wrongly {outcome}",
                    "seconds": seconds,
                    "gateway MiB": gateway if port == "gateway" else 0.0,
                    "shard MiB": shard,
                    "longest wait ms": 1e3 * pipe.recv(),
                }
            )
            print(port, *rows[-1].values(), sep="; ", file=sys.stderr)  # a table takes minutes
    pipe.send(False)
    other.join()
    return rows


def main() -> int:
    report, rows = Report("worst_requests"), []
    with LocalServer("--shards", "2", "--in-memory") as server:
        with Client(server.address) as client:
            create_tables(client, _KEYS)
            pids = server.process.pid, client.status().shards[0].pid
        with grpc.insecure_channel(server.address, CHANNEL_OPTIONS) as channel:
            call: Any = channel.unary_unary(PATHS["GetShardMap"])
            shard = cluster_pb2.GetShardMapResponse.FromString(call(b"")).shards[0]
        idle_mib = {pid: resident_mib(pid, "VmRSS") for pid in pids}
        for port, address in {
            "stream port": f"{shard.host}:{shard.stream_port}",
            "shard": f"{shard.host}:{shard.port}",
            "gateway": server.address,
        }.items():
            if measured := measure(server, port, address, idle_mib, " ".join(sys.argv[1:])):
                report.table(port, measured)
                rows += measured
    report.at_most("wrong outcomes", sum("wrongly" in row["outcome"] for row in rows), 0)
    peak_mib = max(max(row["gateway MiB"], row["shard MiB"]) for row in rows)
    report.at_most("peak MiB", peak_mib, Limits().max_bytes_in_flight / MIB)
    for kind in dict.fromkeys(row["request"].split(",")[0] for row in rows):
        longest = max(row["longest wait ms"] for row in rows if row["request"].startswith(kind))
        report.at_most(f"longest wait behind: {kind}", longest, _LONGEST_WAIT_MS)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
