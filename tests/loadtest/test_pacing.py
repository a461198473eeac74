"""Latency accounting, on a clock that moves only when it is told to."""

import hashlib
import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from random import Random

import numpy as np
import pytest

from embedserve.loadtest.generator import starved_s
from embedserve.loadtest.latencies import Latencies
from embedserve.loadtest.pacing import Clock, Request, Schedule, drive
from embedserve.loadtest.workloads import WORKLOADS


class StoppedClock(Clock):
    seconds = 1000.0

    def now(self):
        return self.seconds

    def sleep(self, seconds):
        self.seconds += seconds


def latencies_of(send_times, *, duration_s, rate=None, window=1, flush_s=0):
    """The last of `send_times` repeats. Also returns how many requests went unsent."""

    def send(seconds):
        clock.sleep(seconds)
        return 1  # key

    clock, latencies = StoppedClock(), []
    times = chain(send_times, repeat(send_times[-1]))
    requests = (Request("push", partial(send, seconds)) for seconds in times)
    schedule = Schedule(clock, duration_s, rate)
    flush = partial(clock.sleep, flush_s)
    drive(schedule, requests, lambda _, seconds, keys: latencies.append(seconds), window, flush)
    return latencies, schedule.unsent


def test_a_closed_loop_sees_a_stall_once():
    assert latencies_of([1, 7, 1], duration_s=10) == ([1, 7, 1, 1], 0)


def test_an_open_loop_charges_a_stall_to_every_request_that_it_delays():
    assert latencies_of([1, 7, 1], duration_s=20, rate=0.5) == ([1, 7, 6, 5, 4, 3, 2, 1, 1, 1], 0)


def test_an_open_loop_sends_what_a_stall_at_its_end_held_up():
    assert latencies_of([1, 5, 0], duration_s=4, rate=1) == ([1, 5, 4, 3], 0)


def test_an_open_loop_that_falls_far_behind_says_what_it_never_sent():
    assert latencies_of([4], duration_s=10, rate=1) == ([4, 7, 10, 13, 16], 5)


def test_poisson_arrivals_keep_the_rate_and_have_exponential_gaps():
    schedule = Schedule(StoppedClock(), 100, 200, Random(0))
    turns = np.array(list(iter(schedule.await_turn, None))) - StoppedClock.seconds
    assert np.histogram(turns, 4, (0, 100))[0] == pytest.approx([5000] * 4, rel=0.05)
    assert len(turns) == 20_000 and turns[-1] < 100
    gaps = np.diff(turns) * 200
    assert [(gaps > x).mean() for x in (0, 1, 3)] == pytest.approx(np.exp([0, -1, -3]), abs=0.01)


def test_a_pipelined_push_lasts_until_the_window_or_the_flush_proves_its_answer():
    assert latencies_of([1], duration_s=5, window=3, flush_s=10) == ([3, 3, 3, 12, 11], 0)


def test_percentiles_and_rates():
    latencies = Latencies()
    for milliseconds in range(1, 2001):
        latencies.record("slow" if milliseconds > 1500 else "quick", milliseconds / 1000, 10)
    latencies = pickle.loads(pickle.dumps(latencies))  # as from another process
    total = latencies.total(elapsed_s=4)
    assert (total.rows, total.rows_per_s, total.requests_per_s) == (20_000, 5000, 500)
    percentiles = total.p50_ms, total.p99_ms, total.p999_ms, total.max_ms
    assert percentiles == pytest.approx((1000, 1980, 1998, 2000), rel=0.001)
    assert latencies.by_operation(4)["slow"].p50_ms == pytest.approx(1750, rel=0.001)


@pytest.mark.parametrize("reads", [0, 25, 90, 100])
def test_a_mixed_workload_keeps_its_read_share(reads):
    requests = islice(WORKLOADS["mixed"].requests(None, reads / 100), 100)
    assert [request.operation for request in requests].count("lookup") == reads


@pytest.mark.skipif(not Path("/proc/thread-self/schedstat").exists(), reason="Linux tells it")
def test_a_thread_knows_how_long_it_waited_for_a_core():
    def share_one_core():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # of this thread alone
        before_s = starved_s()
        together.wait()
        hashlib.pbkdf2_hmac("sha256", b"", b"", 100_000)  # which lets go of the GIL
        return starved_s() - before_s, time.thread_time()

    together = threading.Barrier(3)
    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(share_one_core) for _ in range(3)]
    waited_s, worked_s = np.sum([run.result() for run in runs], axis=0)
    assert waited_s > worked_s / 2
