import copy
import itertools

import numpy as np
import pytest
import torch

from embedserve import SGD, Normal
from embedserve.client.steps import StepWriter
from embedserve.torch import Job, convert
from tests.torch.twins import DIM, RATE, ROWS, Model

_runs = itertools.count()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def trainable(new_table):
    """Makes tables of random rows, of which half exist.

    The default seed comes from the table's name, which depends on how many tests ran before.
    """

    def create(optimizer=None, **options):
        options |= {"initializer": Normal(seed=0), "optimizer": optimizer or SGD(0.1)}
        table = new_table(DIM, **options)
        table.add(np.arange(0, ROWS, 2), np.ones((ROWS // 2, DIM)))
        return table

    return create


@pytest.fixture
def counter(new_table):
    """Makes tables whose rows are minus the sum of their gradients."""
    return lambda **options: new_table(1, optimizer=SGD(1), **options)


@pytest.fixture
def pushes(monkeypatch):
    """The gradients by key of every push to a table of dim 1, in order."""
    seen, take_step = [], StepWriter.take_step

    def record(writer, steps):
        for keys, gradients, _ in steps.values():
            seen.append(dict(zip(keys.tolist(), gradients.flatten().tolist(), strict=True)))
            assert len(seen[-1]) == len(keys)
        return take_step(writer, steps)

    monkeypatch.setattr(StepWriter, "take_step", record)
    return seen


@pytest.fixture
def prefix(client):
    """For the names of tables, groups and checkpoints, which are dropped afterwards."""
    prefix = f"run-{next(_runs)}."
    yield prefix
    for table in client.list_tables():
        if table.name.startswith(prefix):
            client.drop_table(table.name)
    for snapshot in client.list_snapshots():
        if snapshot.name.startswith(prefix):
            client.drop_snapshot(snapshot.name)


@pytest.fixture
def job():
    with Job() as job:
        yield job


@pytest.fixture
def converted(client, job, prefix):
    """Converts a copy of a model."""

    def create(model, optimizer=None, **options):
        options = {"optimizer": optimizer or SGD(RATE), "prefix": prefix} | options
        return convert(copy.deepcopy(model), client, options.pop("job", job), **options)

    return create


@pytest.fixture
def local():
    return Model()


@pytest.fixture
def model(local, converted):
    return converted(local)
