"""Finds the highest rate that keeps a latency, and says what ran out beyond it."""

from collections.abc import Callable
from dataclasses import dataclass
from math import sqrt
from typing import TypeAlias

from embedserve.loadtest.report import Limit, Trial

Try: TypeAlias = Callable[[float | None], Trial]  # takes a rate, or None for a closed loop

_FIRST_SHARES = (0.25, 0.5, 0.75, 1.0)  # of the closed loop's rate
_STEP = 1.1  # the search ends when the rates that hold and fail are this close
_MOST_STEPS = 5  # in one direction
_CONFIRMATIONS = 3
# Queues grow quickly beyond this share of the time.
_NEARLY_FULL = 0.6
_SATURATED = 0.9
# A generator whose requests spend this share of their time waiting for its cores has too few.
_STARVED = 0.2


@dataclass(frozen=True)
class Found:
    """`shown` is the worst trial at `max_rate`, and `beyond` the slowest that failed above it.

    If no rate kept the latency, `max_rate` is 0 and both are the trial at the lowest rate.
    """

    max_rate: float
    shown: Trial
    beyond: Trial | None


def search(run_trial: Try, p99_ms: float) -> Found:
    """One trial may be lucky or unlucky.

    So a rate is given up after two failures, and is the answer after several successes in a row.
    """
    trials: list[Trial] = []

    def holds(rate: float) -> bool:
        trials.append(run_trial(rate))
        return trials[-1].keeps(p99_ms)

    def can_hold(rate: float) -> bool:
        return holds(rate) or (not _is_saturated(trials[-1]) and holds(rate))

    rate = _edge(can_hold, run_trial(None).total.requests_per_s)
    for attempt in range(1, _MOST_STEPS + 2) if rate else ():
        if all(holds(rate) for _ in range(_CONFIRMATIONS)):
            worst = max(trials[-_CONFIRMATIONS:], key=lambda trial: trial.total.p99_ms)
            failed = [t for t in trials if _rate(t) > rate and not t.keeps(p99_ms)]
            return Found(rate, worst, min(failed, key=_rate, default=None))
        rate = _rounded(rate / _STEP**attempt)
    lowest = min((trial for trial in trials if not trial.keeps(p99_ms)), key=_rate)
    return Found(0, lowest, lowest)


def limit_of(trial: Trial) -> Limit:
    """What ran out in a closed loop, or in a trial that did not keep up."""
    server_share = trial.server_busy_share
    if _has_full_core(trial):
        return "generator"
    if (server_share or 0) >= _NEARLY_FULL:
        return "server"
    if trial.generator_starved_share > _STARVED * trial.workers_busy_share:
        return "generator"
    if server_share is None:
        return "server"
    return "workers" if trial.workers_busy_share >= _NEARLY_FULL else "pauses"


def explanation(trial: Trial) -> str:
    """`limit_of`, for a reader."""
    where = f"At {trial.rate:,g} requests/s" if trial.rate else "In this closed loop"
    server = "The server does not say how busy it is."
    if trial.server:
        busiest = max(trial.server, key=lambda process: process.busy_share)
        server = f"The server was busy {busiest.busy_share:.0%} of the time ({busiest.name})."
    cpu = f"{trial.generator_cpu_share:.0%} of a core"
    lack = (
        f"it used {cpu}. Give it more --processes, or a machine of its own"
        if _has_full_core(trial)
        else "its threads had to wait for a free core. Give it a machine with idle cores"
    )
    return {
        "server": f"{where} the server ran out. {server} The load generator used {cpu}.",
        "generator": f"{where} the load generator ran out: {lack}. The server may take more. "
        f"{server}",
        "workers": f"{where} the load generator ran out of workers, which were all waiting for "
        f"answers. Give it more --concurrency. The server may take more. {server}",
        "pauses": f"{where} nothing ran out. The load generator used {cpu}, so the latency comes "
        f"from single slow requests, or from pauses of the machines, network or server. {server}",
    }[limit_of(trial)]


def _is_saturated(trial: Trial) -> bool:
    """Then its failure was no accident."""
    return max(trial.generator_cpu_share, trial.server_busy_share or 0) >= _SATURATED


def _has_full_core(trial: Trial) -> bool:
    return trial.generator_cpu_share >= max(_NEARLY_FULL, trial.server_busy_share or 0)


def _edge(holds: Callable[[float], bool], closed_rate: float) -> float:
    """About the highest rate that can hold, or 0."""
    rates = [_rounded(share * closed_rate) for share in _FIRST_SHARES]
    # All are tried, so that one pause of the machine cannot end the search at a low rate.
    low = max([rate for rate in rates if holds(rate)], default=0.0)
    high = min((rate for rate in rates if rate > low), default=0.0)
    for _ in range(_MOST_STEPS):
        if not (low and high):
            rate = _rounded(low * 1.25 if low else high / 2)
            low, high = (rate, high) if holds(rate) else (low, rate)
    while low and high > low * _STEP:
        rate = _rounded(sqrt(low * high))
        low, high = (rate, high) if holds(rate) else (low, rate)
    return low


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")


def _rate(trial: Trial) -> float:
    return trial.rate or 0.0
