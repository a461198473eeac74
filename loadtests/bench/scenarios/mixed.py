"""The tail of lookups while another process pushes to the same table at half of its capacity."""

import statistics
from functools import partial

import numpy as np

from embedserve.core.dtypes import Keys
from loadtests.bench.bench import DISTRIBUTIONS, ROWS, Bench, Comparison
from loadtests.bench.ours import Ours
from loadtests.bench.pusher import Pusher, pusher
from loadtests.bench.race import Rounds, race
from loadtests.bench.scenarios.small import FEW
from loadtests.bench.subject import Subject
from loadtests.bench.turns import latency

_IDLE, _BUSY = "idle", "under pushes"
_LOAD, _PERCENTILE = 0.5, 99


def mixed(bench: Bench, ours: Subject[Ours]) -> None:
    stream = ours.pushing(ours.store.add_all)
    full_pace_s = {
        keys: race({keys: stream}, partial(bench.draw, keys, bench.size.batches), 3).median_s(keys)
        for keys in DISTRIBUTIONS
    }
    with pusher(ours.store.address, ours.store.table.name) as other:
        for rows in (ROWS, FEW):
            title, rounds = f"lookup of {rows:,} rows, p{_PERCENTILE} latency", {}
            for keys, pace_s in full_pace_s.items():
                rounds[keys], load = _tails(bench, ours, other, keys, rows, pace_s)
                # A pusher that fell behind would flatter the lookups.
                what = f"{title}, {keys}: share of capacity pushed"
                bench.report.at_least(what, load, 0.95 * _LOAD)
            tails = Comparison(bench.report, title, rounds).show(None)
            if rows == ROWS:
                tails.time_at_most(3, over=_IDLE, side=_BUSY)


def _tails(
    bench: Bench, ours: Subject[Ours], other: Pusher, keys: str, rows: int, full_pace_s: float
) -> tuple[Rounds, float]:
    """With the share of capacity that was in fact pushed."""
    loads, reference = [], ours.reference

    def busy(batches: Keys) -> float:
        pushed = bench.draw(keys, bench.size.batches)
        other.start(pushed, reference.values(ROWS), full_pace_s / _LOAD)
        tail_s = latency(ours.store.get, reference.check_whole, _PERCENTILE)(batches)
        count, seconds = other.stop()
        ours.check_pushed(np.resize(pushed, (count, ROWS)))
        loads.append(count * full_pace_s / seconds)
        return tail_s

    turns = {_BUSY: busy, _IDLE: latency(ours.store.get, reference.check, _PERCENTILE)}
    draw = partial(bench.draw, keys, 4 * bench.size.batches, rows)
    return race(turns, draw, bench.size.long_rounds), statistics.median(loads)
