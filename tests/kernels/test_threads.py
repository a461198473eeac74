import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from embedserve_kernels.cpu import threads


def meet(parts):
    """Succeeds only if all the parts really run at once."""
    barrier = threading.Barrier(parts, timeout=60)
    assert sorted(threads.run_parts(lambda _: barrier.wait(), parts)) == list(range(parts))


def test_parts_run_side_by_side_in_a_forked_child_too():
    meet(3)
    child = multiprocessing.get_context("fork").Process(target=meet, args=(3,))
    child.start()
    child.join()
    assert child.exitcode == 0


def test_concurrent_callers_run_each_part_once():
    def call(_):
        ran = []
        threads.run_parts(ran.append, 4)
        return sorted(ran)

    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(call, range(200))) == [[0, 1, 2, 3]] * 200


def test_a_worker_s_failure_reaches_the_caller():
    barrier = threading.Barrier(2, timeout=60)

    def task(part):
        barrier.wait()
        return 1 // (1 - part)

    with pytest.raises(ZeroDivisionError):
        threads.run_parts(task, 2)


def test_torch_sets_the_limit(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert (threads.count_parts(1000), threads.count_parts(2**40)) == (1, 3)


def test_workers_treat_subnormals_as_their_caller_does():
    def halved(_):
        barrier.wait()
        return sys.float_info.min / 2 > 0

    barrier, kept = threading.Barrier(2, timeout=60), []
    for flushes in (False, True, False):
        torch.set_flush_denormal(flushes)
        kept.append(threads.run_parts(halved, 2))
    assert kept == [[True, True], [False, False], [True, True]]
