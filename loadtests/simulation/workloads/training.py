"""A trainer that sends its rates, changes its optimizer, and resumes from its own snapshots.

Its table has a padding key, and rounds stochastically. Its rows and state must be the bytes that
the kernel gives for the same steps on one dense tensor, with no engine, shard or log around it.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from embedserve import SGD, Adagrad, Adam, AsyncClient, AsyncTable
from embedserve.core.errors import AlreadyExists, FailedPrecondition, Incomplete, OutcomeUnknown
from embedserve.core.optimizers import Optimizer
from embedserve_kernels.backend import Rule
from embedserve_kernels.dispatch import backend_for
from loadtests.simulation.machine.scheduler import Violation
from loadtests.simulation.workloads.calling import (
    PASSING,
    attempt,
    connect,
    insist,
    settle,
    timeout_s,
)
from loadtests.simulation.world import World

_NAME, _KEY_COUNT, _DIM, _PADDING_KEY = "trained", 12, 8, 5
# The two Adams have a state of one shape, which must start anew all the same.
_OPTIMIZERS: dict[Optimizer, Rule] = {
    SGD(1): Rule("sgd", 1),
    Adagrad(1, eps=1e-8): Rule("adagrad", 1),
    Adam(): Rule("adam", 1),
    Adam(betas=(0.5, 0.75)): Rule("adam", 1, beta1=0.5, beta2=0.75),
}


@dataclass(frozen=True)
class _Model:
    optimizer: Optimizer
    rows: torch.Tensor
    state: torch.Tensor

    @classmethod
    def starting(cls, optimizer: Optimizer, rows: torch.Tensor) -> "_Model":
        return cls(optimizer, rows, torch.zeros(_KEY_COUNT, _rule(optimizer).state_width(_DIM)))

    def after(self, keys: Any, gradients: Any, lr: float) -> "_Model":
        later = replace(self, rows=self.rows.clone(), state=self.state.clone())
        batch = (torch.from_numpy(each[keys != _PADDING_KEY]) for each in (keys, gradients))
        step = backend_for(torch.device("cpu")).apply_gradients_
        step(later.rows, later.state, next(batch), next(batch), _rule(self.optimizer, lr))
        return later


async def run(world: World) -> None:
    if world.plan.fsync == "interval" and "power_cut" in world.plan.faults:
        return  # acknowledged steps may then be lost
    async with connect(world) as client:
        await _Trainer(world, client).run()


class _Trainer:
    def __init__(self, world: World, client: AsyncClient) -> None:
        self._world, self._client = world, client
        self._numbers = np.random.default_rng(world.rng.getrandbits(64))
        rows = torch.zeros(_KEY_COUNT, _DIM, dtype=torch.bfloat16)
        self._model = self._saved = _Model.starting(SGD(1), rows)
        self._snapshot = ""

    async def run(self) -> None:
        world, table = self._world, await self._create()
        await self._save()
        while world.is_stormy:
            await world.pause(0.03)
            if world.chance(0.1):
                await self._change_optimizer(table)
            elif world.chance(0.05):
                await self._save()
            elif world.chance(0.2):
                await self._check(table)
            elif not await self._step(table):
                await self._resume()
        await self._check(await self._create())

    async def _create(self) -> AsyncTable:
        """As a script does at each start, whatever has been altered since."""
        create = partial(self._client.create_table, _NAME, _DIM, "bfloat16", exist_ok=True)
        create = partial(create, optimizer=SGD(1), rounding="stochastic", deterministic=True)
        return await insist(self._world, partial(create, padding_key=_PADDING_KEY))

    async def _step(self, table: AsyncTable) -> bool:
        """False if the step may be applied in part."""
        world, keys = self._world, self._numbers.integers(0, _KEY_COUNT, 16)
        gradients = self._numbers.normal(size=(len(keys), _DIM)).astype(np.float32)
        lr = world.rng.choice([0, 0.001, 0.1])
        call = table.apply_gradients(keys, gradients, lr=lr, timeout_s=timeout_s(world))
        while True:
            try:
                await attempt(world, call)
            except Incomplete as error:
                call = error.retry()
                await world.pause(0.1)
            except (*PASSING, OutcomeUnknown) as error:
                world.note(f"a step ends in {error!r}")
                return not getattr(error, "maybe_applied", True)
            else:
                world.checks["optimizer steps"] += 1
                self._model = self._model.after(keys, gradients, lr)
                return True

    async def _change_optimizer(self, table: AsyncTable) -> None:
        optimizer = self._world.rng.choice(list(_OPTIMIZERS))
        await self._change(partial(table.alter, optimizer=optimizer))
        self._world.note(f"{table} now has {optimizer}")
        if optimizer != self._model.optimizer:
            self._world.checks["changes of optimizer"] += 1
            self._model = _Model.starting(optimizer, self._model.rows)

    async def _save(self) -> None:
        name = f"{_NAME} at {self._world.now_s:.6f}"
        with suppress(AlreadyExists):  # by an attempt whose answer was lost
            await self._change(partial(self._client.snapshot, name, [_NAME]))
        listed = await insist(self._world, self._client.list_snapshots)
        if [each.tables for each in listed if each.name == name] != [[_NAME]]:
            raise Violation(f"snapshot {name!r} is not of {_NAME!r} alone: {listed}")
        self._snapshot, self._saved = name, self._model

    async def _resume(self) -> None:
        await self._change(partial(self._client.restore, self._snapshot))
        self._world.checks["restores"] += 1
        self._model = self._saved

    async def _change(self, call: Callable[[], Awaitable[object]]) -> None:
        """Make it, and see that no earlier try of it can come after the next change."""
        faults = self._world.faults.total()
        await insist(self._world, call)
        if self._world.faults.total() > faults:
            await settle(self._world, self._client)

    async def _check(self, table: AsyncTable) -> None:
        world, model = self._world, self._model

        async def scan() -> list[tuple[Any, ...]]:
            while True:
                with suppress(FailedPrecondition):  # its shard restarted
                    return [page async for page in table.scan(state=True)]

        rows, state = np.zeros(model.rows.shape, np.float32), np.zeros_like(model.state.numpy())
        for keys, some_rows, some_state in await insist(world, scan):
            rows[keys], state[keys] = some_rows, some_state
        world.checks["rows read"] += _KEY_COUNT
        wrong = (rows != model.rows.float().numpy()).any(1) | (state != model.state.numpy()).any(1)
        if wrong.any():
            raise Violation(f"keys {wrong.nonzero()[0]} of {table} have other bytes than the model")


def _rule(optimizer: Optimizer, lr: float = 1) -> Rule:
    return _OPTIMIZERS[optimizer]._replace(lr=lr, rounding="stochastic")
