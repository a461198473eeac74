import subprocess
import sys
from contextlib import suppress

import pytest
import torch
from torch import tensor
from torch.utils.checkpoint import checkpoint

from embedserve import InvalidArgument, Unavailable
from embedserve.client.steps import StepWriter
from embedserve.torch import Embedding, EmbeddingBag, Job
from tests.support.checks import refused

ONE = tensor([1])


def test_a_backward_pass_is_one_merged_push_however_often_a_table_is_used(counter, client, pushes):
    table = counter()
    with Job() as job:
        plain, bag = Embedding(table, job), EmbeddingBag(client.table(table.name), job)
        (plain(tensor([1, 2, 1])).sum() + plain(ONE).sum() + bag(tensor([[2, 3]])).sum()).backward()
        assert pushes == [{1: 3, 2: 1.5, 3: 0.5}]
        assert plain(ONE) == -3


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_parts_belong_to_the_outer_pass(counter, pushes, reentrant):
    module, value = Embedding(counter()), torch.ones(1, requires_grad=True)
    for _ in range(2):
        value = checkpoint(lambda x: x + module(ONE).exp(), value, use_reentrant=reentrant)
    value.sum().backward()
    assert pushes == [{1: 2}]


def test_accumulated_gradients_make_one_step(counter, pushes):
    with Job(scale=0.5) as job:
        module, gradient = Embedding(counter(), job), torch.ones(1, 1)
        with job.accumulate():
            module(tensor([9])).backward(gradient)
            job.zero_grad()
            module(ONE).backward(gradient)
            module(tensor([2])).backward(gradient.fill_(8))
        assert pushes == []
        module(ONE).backward(gradient.fill_(2))
        with job.accumulate():
            module(tensor([3])).backward(gradient)
    assert pushes == [{1: 1.5, 2: 4}, {3: 1}]


def test_a_failed_backward_pass_leaves_nothing_behind(counter, pushes):
    module, early = Embedding(counter()), torch.ones(1, requires_grad=True) * 2
    early.register_hook(lambda _: 1 / 0)
    loss = (early + module(ONE)).sum()
    with pytest.raises(ZeroDivisionError) as _kept_alive:
        loss.backward()
    module(tensor([2])).sum().backward()
    assert pushes == [{2: 1}]


def test_a_gradient_that_is_not_finite_steps_no_table(counter, pushes):
    with Job() as job:
        good, bad = Embedding(counter(), job), Embedding(counter(), job)
        with refused("INVALID_ARGUMENT", f"{bad.table.name}.*key 7 is not finite"):
            (good(ONE) + bad(tensor([2, 7])) * tensor([[1], [torch.inf]])).sum().backward()
        good(tensor([3])).sum().backward()
    assert (job.next_step, pushes) == (1, [{3: 1}])


def test_a_refused_step_lets_other_callbacks_of_the_pass_finish(counter):
    finished, early = [], torch.ones(1, requires_grad=True) * 2
    queue = torch.autograd.Variable._execution_engine.queue_callback
    early.register_hook(lambda _: queue(lambda: finished.append("as DDP's does")))
    with refused("INVALID_ARGUMENT", "not finite"):
        (early + Embedding(counter())(ONE) * torch.inf).sum().backward()
    assert finished


def test_a_step_cut_short_is_finished_by_the_next_call(counter, monkeypatch):
    take_step, faults = StepWriter.take_step, [None, Unavailable("shard 1 is down")]

    def flaky(*arguments):
        if faults and (fault := faults.pop(0)):
            raise fault
        return take_step(*arguments)

    monkeypatch.setattr(StepWriter, "take_step", flaky)
    with Job("job", rank=0, world_size=1) as job:  # in which each mode has a writer of its own
        modules = [Embedding(counter(deterministic=n == 1), job) for n in range(3)]
        with pytest.raises(Unavailable):
            sum(module(ONE) for module in modules).backward()
        assert [module(ONE).item() for module in modules] == [-1, -1, -1]


def test_ranks_step_together_whichever_tables_they_use(counter):
    tables = [counter(deterministic=True) for _ in range(2)]
    jobs = [Job("job", rank=rank, world_size=2) for rank in range(2)]
    first, second = ([Embedding(table, job) for table in tables] for job in jobs)
    first[0](ONE).sum().backward()
    (second[1](ONE) * 4).sum().backward()
    first[1](ONE).sum().backward()
    jobs[1].step()
    for job in jobs:
        job.close()
    assert [table.get(1).item() for table in tables] == [-0.5, -2.5]
    assert [table.groups() for table in tables] == [[], []]


def test_a_rank_that_fails_stays_in_its_group_and_rejoins(counter):
    table = counter(deterministic=True)
    with pytest.raises(KeyError), Job("job", rank=0, world_size=1) as job:
        Embedding(table, job)(ONE).sum().backward()
        job.flush()
        raise KeyError
    assert table.groups()[0].next_steps == [job.next_step] == [1]
    with Job("job", rank=0, world_size=1, start_step=1) as job:
        Embedding(table, job)(ONE).sum().backward()
    assert (table.get(1), table.groups()) == (-2, [])


def test_a_ranks_place_comes_from_torchrun_or_is_asked_for(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    for call, message in [
        (lambda: Job("job"), "needs rank and world_size"),
        (lambda: Job("job", rank=2, world_size=2), "rank must be"),
        (lambda: Job(rank=0), "need a group"),
    ]:
        with refused("INVALID_ARGUMENT", message):
            call()
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert (Job("job").rank, Job("job").scale) == (3, 0.25)


@pytest.mark.routes("direct")
def test_a_script_without_torchrec_that_ends_without_closing_loses_no_step(counter, server):
    table = counter()
    script = (
        "import atexit, os, sys\n"
        "sys.modules['torchrec'] = None\n"  # as if it were not installed
        "atexit.register(os._exit, 0)\n"  # runs last: no push gets out during a slow teardown
        "import torch, embedserve, embedserve.torch\n"
        "table = embedserve.Client(sys.argv[1]).table(sys.argv[2])\n"
        "module = embedserve.torch.EmbeddingCollection({'f': table})\n"
        "module({'f': torch.arange(100_000)})['f'].sum().backward()"
    )
    subprocess.run([sys.executable, "-c", script, server.address, table.name], check=True)
    assert table.count() == 100_000


@pytest.fixture
def two_ranks(counter):
    """Each with a module on each of two deterministic tables."""
    tables = [counter(deterministic=True) for _ in range(2)]
    jobs = [Job("job", rank=rank, world_size=2, scale=1) for rank in range(2)]
    return jobs, [[Embedding(table, job) for table in tables] for job in jobs]


@pytest.mark.parametrize("how", ["zero_grad", "overflow", "not finite"])
def test_a_rank_that_skips_a_step_holds_up_no_other(two_ranks, how):
    jobs, modules = two_ranks
    steady, skipping = (job.optimizer() for job in jobs)
    scaler = torch.amp.GradScaler("cpu")
    modules[0][0](ONE).backward()
    scaler.scale(modules[1][1](ONE) * torch.inf).backward()
    steady.step()
    if how == "overflow":
        scaler.step(skipping)
    elif how == "not finite":
        with refused("INVALID_ARGUMENT", "not finite"):
            skipping.step()
    skipping.zero_grad()
    assert [module(ONE).item() for module in modules[0]] == [-1, 0]
    assert [job.next_step for job in jobs] == [1, 1]


def test_ranks_whose_rates_differ_are_refused_on_every_shard(two_ranks):
    jobs, modules = two_ranks
    for rank, job in enumerate(jobs):
        optimizer = job.optimizer()
        optimizer.param_groups[1]["lr"] = 0.5 + rank
        sum(module(tensor([rank])) for module in modules[rank]).backward()
        with suppress(InvalidArgument):  # which may come this soon
            optimizer.step()
    for job in jobs:
        with refused("INVALID_ARGUMENT", "rank 0 has lr 0.5 and rank 1 has lr 1.5"):
            job.flush()
    assert [module.table.count() for module in modules[0]] == [0, 0]


def test_a_table_can_join_in_mid_run(counter):
    late, early = (counter(deterministic=True) for _ in range(2))
    with Job("job", rank=0, world_size=1) as job:
        first, optimizer = Embedding(early, job), job.optimizer()
        first(ONE).backward()
        optimizer.step(), optimizer.zero_grad()
        (first(ONE) + Embedding(late, job)(ONE)).backward()
        optimizer.step()
    assert (early.get(1), late.get(1), early.groups(), late.groups()) == (-2, -1, [], [])
