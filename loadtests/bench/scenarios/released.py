"""The gateway, deterministic mode and many callers, each against the released code."""

from loadtests.bench import workloads
from loadtests.bench.bench import OURS, RELEASED, WINDOW, Bench
from loadtests.bench.scenarios.bulk import LOOKUP, PIPELINED_LOOKUP, PUSH
from loadtests.bench.turns import Turn
from loadtests.bench.versions import Versions, Workload

_CALLERS, _ROWS = 64, 16


def gateway(bench: Bench, versions: Versions) -> None:
    for title, sides in {
        PUSH: _sides(versions, workloads.gateway_pushes),
        LOOKUP: _sides(versions, workloads.gateway_lookups),
        PIPELINED_LOOKUP: _sides(versions, workloads.shared_lookups, WINDOW, False),
    }.items():
        calls = bench.compare(f"{title}, through the gateway", sides, rounds=bench.size.long_rounds)
        calls.speed_at_least(1, over=RELEASED)


def deterministic(bench: Bench, versions: Versions) -> None:
    sides = _sides(versions, workloads.deterministic_pushes)
    bench.compare(f"{PUSH}, in deterministic mode", sides).speed_at_least(1, over=RELEASED)


def callers(bench: Bench, versions: Versions) -> None:
    sides = _sides(versions, workloads.shared_lookups, _CALLERS, True)
    title = f"{_CALLERS} callers of {_ROWS} rows each"
    lookups = bench.compare(title, sides, rows=_ROWS, length=12)
    for way in ("tasks", "threads"):
        lookups.speed_at_least(1, over=f"{RELEASED}, {way}", side=f"{OURS}, {way}")


def _sides(versions: Versions, workload: Workload, *arguments: object) -> dict[str, Turn]:
    return {
        f"{version}, {way}": turn
        for version, client in versions.items()
        for way, turn in client.turns(workload, *arguments).items()
    }
