"""The search, on servers that are formulas."""

import itertools
from dataclasses import fields

import pytest

from embedserve.client.rates import ProcessRates
from embedserve.loadtest import Measurement, Trial
from embedserve.loadtest.search import explanation, limit_of, search


def trial(rate, p99_ms, *, sent=None, unsent=0, generator=0.1, starved=0, workers=0.1, server=0.9):
    total = Measurement(1, 1, sent or rate, 1, 0, p99_ms, 0, 0, {})
    figures = {field.name: 0 for field in fields(ProcessRates)} | {"busy_share": server}
    processes = [] if server is None else [ProcessRates(**figures)]
    return Trial(rate, 1, unsent, total, {}, generator, starved, workers, processes, {})


def searched(p99_ms_at, closed_rate=1000, **shares):
    rates = []

    def run_trial(rate):
        rates.append(rate)
        return trial(rate, p99_ms_at(rate) if rate else 1, sent=closed_rate, **shares)

    return search(run_trial, 10), rates[1:]


@pytest.mark.parametrize("edge", [20, 180, 500, 870, 999, 1900])
def test_it_ends_within_a_tenth_below_the_edge(edge):
    found, rates = searched(lambda rate: 5 if rate <= edge else 50)
    assert edge / 1.1 <= found.max_rate <= edge < found.beyond.rate <= 1.1 * found.max_rate
    assert found.shown.rate == found.max_rate and len(rates) <= 14


def test_one_pause_at_a_low_rate_does_not_end_it():
    found, _ = searched(lambda rate: 50 if rate == 250 or rate > 800 else 5)
    assert found.max_rate > 720


def test_a_pause_of_several_trials_does_not_halve_the_answer():
    clock = itertools.count()

    def paused_at_first(rate):
        return 50 if next(clock) in (1, 2, 3) or rate > 800 else 5

    assert searched(paused_at_first, server=0.5)[0].max_rate > 720


def test_a_rate_that_holds_only_by_luck_is_not_the_answer():
    seen = set()

    def holds_once_above_600(rate):
        is_lucky = rate not in seen and rate < 900
        seen.add(rate)
        return 5 if rate <= 600 or is_lucky else 50

    assert 400 < searched(holds_once_above_600)[0].max_rate <= 600


def test_no_rate_may_be_low_enough():
    found, rates = searched(lambda _: 11)
    assert (found.max_rate, found.shown.rate) == (0, min(rates))


def test_requests_that_went_unsent_fail_a_trial():
    assert trial(1, 10).keeps(10) and not trial(1, 1, unsent=1).keeps(10)


@pytest.mark.parametrize(
    ("shares", "limit", "words"),
    [
        ({"generator": 0.7, "workers": 1, "server": 0.95}, "server", "the server ran out"),
        ({"generator": 0.95, "workers": 1, "server": 0.7}, "generator", "more --processes"),
        ({"generator": 0.95, "server": None}, "generator", "does not say"),
        ({"workers": 0.99, "server": 0.2}, "workers", "more --concurrency"),
        ({"workers": 1, "starved": 0.4, "server": 0.05}, "generator", "wait for a free core"),
        ({"workers": 1, "starved": 0.4}, "server", "the server ran out"),
        ({"server": 0.2}, "pauses", "nothing ran out"),
    ],
)
def test_what_ran_out(shares, limit, words):
    failed = trial(100, 50, **shares)
    assert limit_of(failed) == limit and words in explanation(failed)
