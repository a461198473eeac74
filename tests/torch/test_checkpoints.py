import io
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, tensor

from embedserve import SGD, Adagrad
from embedserve.torch import Embedding, Job
from tests.support.checks import refused
from tests.torch.twins import DIM, ROWS, keys

ONE = tensor([1])
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def train(model, job, until):
    for step in range(job.next_step, until):
        torch.manual_seed(step)
        model(keys(8)).square().sum().backward()
    job.flush()


@pytest.mark.parametrize("group", [None, "job"])
@pytest.mark.parametrize("when", ["before", "after", "after, on new tables", "in mid-run"])
def test_a_resumed_run_ends_as_one_never_stopped(converted, prefix, counter, when, group):
    local, bystander = nn.Sequential(nn.Embedding(ROWS, DIM)), counter()
    place = {"rank": 0, "world_size": 1} if group else {}
    job, file = Job(group, **place), io.BytesIO()
    model = converted(local, Adagrad(0.1), job=job, deterministic=True)
    train(model, job, 3)
    torch.save(job.checkpoint(prefix), file)
    train(model, job, 6)
    expected, saved = model[0].table.digest(state=True), torch.load(io.BytesIO(file.getvalue()))
    bystander.set([1], [[1]])
    if when == "after, on new tables":
        model[0].table.drop()
    if when != "in mid-run":
        job = Job(group, **place)
        if when == "before":
            job.resume(saved)
        model = converted(local, Adagrad(0.1), job=job, deterministic=True)
    if when != "before":
        job.resume(saved)
    assert job.next_step == 3
    assert model[0].table.digest(state=True) != expected
    train(model, job, 6)
    job.close()
    assert (model[0].table.digest(state=True), bystander.count()) == (expected, 1)


def test_a_module_that_is_built_after_resume_reads_the_restored_rows(client, prefix, job):
    def new_tables():
        return [client.create_table(prefix + name, 1, optimizer=SGD(1)) for name in "ab"]

    tables = new_tables()
    sum(Embedding(table, job)(ONE) for table in tables).backward()
    saved = job.checkpoint(prefix)
    for table in tables:
        table.drop()
    with Job() as later:
        later.resume(saved)
        assert [Embedding(table, later)(ONE) for table in new_tables()] == [-1, -1]


@pytest.mark.parametrize("place", [{}, {"group": "job", "rank": 0, "world_size": 1}])
def test_a_model_that_is_built_before_a_restore_trains(client, counter, prefix, place):
    table = counter()
    client.snapshot(prefix, tables=[table.name])
    with Job(**place) as job:
        module = Embedding(table, job)
        client.restore(prefix)
        module(ONE).backward()
        assert module(ONE) == -1


def test_keep_drops_only_older_checkpoints_and_none_is_overwritten(client, counter, prefix, job):
    module = Embedding(counter(), job)
    other = job.checkpoint(f"{prefix}-step-1")["snapshot"]
    saved = [job.checkpoint(prefix, keep=2)]
    for _ in range(2):
        module(ONE).backward()
        saved.append(job.checkpoint(prefix, keep=2))
    job.resume(saved[1])
    (module(ONE) * 5).backward()
    saved.append(job.checkpoint(prefix, keep=2))
    listed = {each.name for each in client.list_snapshots() if each.name.startswith(prefix)}
    assert listed == {other, saved[2]["snapshot"], saved[3]["snapshot"]}
    for checkpoint, row in [(saved[2], -2), (saved[3], -6)]:
        job.resume(checkpoint)
        assert module(ONE) == row
    with refused("NOT_FOUND", "was dropped"):
        job.resume(saved[0])
    with refused("INVALID_ARGUMENT", r"what job.checkpoint\(\) returns"):
        job.resume({"sparse": saved[2]})


def test_a_member_gets_no_snapshot_of_other_tables_or_of_an_earlier_moment(counter, prefix):
    with Job("a", rank=0, world_size=1) as first, Job("b", rank=0, world_size=1) as second:
        _, module = Embedding(counter(), first), Embedding(counter(), second)
        others = first.checkpoint(prefix)
        saved = {}
        for row in (5, 6):
            module.table.set([1], [[row]])
            saved[row] = second.checkpoint(prefix, keep=2)
        first.resume(others)
        for row, checkpoint in saved.items():
            second.resume(checkpoint)
            assert module(ONE) == row


def test_a_later_snapshot_of_the_same_name_is_not_resumed(client, counter, prefix, job):
    Embedding(counter(), job)
    saved = job.checkpoint(prefix)
    client.drop_snapshot(saved["snapshot"])
    time.sleep(0.002)
    assert job.checkpoint(prefix)["snapshot"] == saved["snapshot"]
    with refused("NOT_FOUND", "was dropped"):
        job.resume(saved)


@pytest.mark.parametrize("is_built_first", [False, True])
def test_a_table_that_the_checkpoint_lacks_is_warned_of(counter, prefix, job, is_built_first):
    Embedding(counter(), job)
    saved, other = job.checkpoint(prefix), counter()
    with Job() as later:
        calls = [lambda: later.resume(saved), lambda: Embedding(other, later)]
        with pytest.warns(RuntimeWarning, match=f"{other.name}' is not resumed"):
            for call in reversed(calls) if is_built_first else calls:
                call()
        later.step()
        Embedding(counter(), later)


@pytest.mark.parametrize("deterministic", [False, True])
def test_ranks_save_and_resume_at_one_step(converted, client, prefix, deterministic):
    def run(rank):
        with Job("job", rank=rank, world_size=2, scale=1) as job:
            local = nn.Sequential(
                nn.Embedding.from_pretrained(torch.full((2, 1), float(rank)), False)
            )
            model = converted(local, SGD(1), job=job, deterministic=deterministic)
            for step in range(6):
                model(ONE).backward()
                if step == 2:
                    saved = job.checkpoint(prefix)
            job.resume(saved)
            model(tensor([0])).backward()
            return saved

    with ThreadPoolExecutor() as ranks:
        first, second = ranks.map(run, [1, 0])
    assert first == second
    assert client.table(f"{prefix}0").get([0, 1]).tolist() == [[-2], [-6]]


def test_a_run_resumes_on_another_number_of_ranks(counter, prefix):
    table = counter(deterministic=True)
    with Job("job", rank=0, world_size=1) as job:
        Embedding(table, job)(ONE).backward()
        saved = job.checkpoint(prefix)

    def run(rank):
        with Job("job", rank=rank, world_size=2, scale=1) as job:
            module = Embedding(table, job)
            job.resume(saved)
            module(ONE).backward()

    with ThreadPoolExecutor() as ranks:
        list(ranks.map(run, [1, 0]))
    assert (table.get(1), table.groups()) == (-3, [])


def test_ranks_that_do_not_meet_are_told(counter, prefix):
    table, jobs = counter(), [Job("job", rank=rank, world_size=2) for rank in range(2)]
    for job in jobs:
        job.enrol(table)
    jobs[1].step()
    with refused("DEADLINE_EXCEEDED", "other ranks to reach step 1"):
        jobs[1].checkpoint(prefix, timeout_s=0.05)
    with refused("FAILED_PRECONDITION", "rank 1 is past step 0"):
        jobs[0].checkpoint(prefix)
    jobs[0].step()
    saved = jobs[0].checkpoint(prefix)
    for job in jobs:
        with refused("DEADLINE_EXCEEDED", "all ranks to call job.resume"):
            job.resume(saved, timeout_s=0.05)
