"""A training step of TorchRec's DLRM on 26 tables, converted against unconverted.

python -m loadtests.training
"""

import copy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

import embedserve
from embedserve.cluster.local import LocalServer
from embedserve.torch import Job, convert
from loadtests.report import Report

_TABLES, _DIM, _ROWS, _BATCH, _DENSE = 26, 16, 100_000, 256, 13
_FEATURES = [f"f{number}" for number in range(_TABLES)]
_RATE = 0.05
_ROUNDS, _STEPS_PER_ROUND = 31, 20

Train = Callable[[Sequence[Any]], None]


def main() -> int:
    torch.set_num_threads(1)  # which is the faster at this size, for the unconverted model too
    report = Report("training", tables=_TABLES, dim=_DIM, rows=_ROWS, batch=_BATCH)
    model, batches = dlrm(), [batch() for _ in range(_STEPS_PER_ROUND * _ROUNDS)]
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        server = stack.enter_context(LocalServer("--shards", "2", "--data-dir", folder))
        remote = stack.enter_context(embedserve.Client(server.address))
        local = stack.enter_context(embedserve.open())
        alone, here, member = map(
            stack.enter_context, (Job(), Job(), Job("g", rank=0, world_size=1))
        )
        subjects = {
            "unconverted": unconverted(model),
            "open()": converted(model, local, here),
            "two shards": converted(model, remote, alone),
            "deterministic group": converted(
                model, remote, member, prefix="g.", deterministic=True
            ),
        }
        _round(subjects, batches[:_STEPS_PER_ROUND])
        starts = range(0, len(batches), _STEPS_PER_ROUND)
        rounds = [_round(subjects, batches[at : at + _STEPS_PER_ROUND]) for at in starts]
    ratios = {
        name: statistics.median(each[name] / each["unconverted"] for each in rounds)
        for name in subjects
    }
    rows = [
        {"model": name, "ms": statistics.median(each[name] for each in rounds), "ratio": ratio}
        for name, ratio in ratios.items()
    ]
    report.table(f"a step; medians of {_ROUNDS} rounds in turn", rows)
    report.at_most("through two shards, over unconverted", ratios["two shards"], 1.5)
    report.at_most("through open(), over unconverted", ratios["open()"], 1)
    return report.finish()


def dlrm() -> torch.nn.Module:
    torch.manual_seed(0)
    configs = [EmbeddingBagConfig(_ROWS, _DIM, name) for name in _FEATURES]
    model: torch.nn.Module = DLRM(EmbeddingBagCollection(configs), _DENSE, [64, _DIM], [64, 1])
    return model


def batch() -> tuple[torch.Tensor, ...]:
    """One key per bag, evenly drawn: hardly any repeats, so hardly any rows to spare."""
    keys = torch.randint(_ROWS, (_TABLES * _BATCH,))
    return torch.randn(_BATCH, _DENSE), keys, torch.randint(2, (_BATCH, 1)).float()


def unconverted(model: torch.nn.Module) -> Train:
    """With sparse gradients. TorchRec's default, a dense one for each table, is far slower."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, torch.nn.EmbeddingBag):
            module.sparse = True
    return _trainer(model, [torch.optim.SGD(model.parameters(), _RATE)], lambda: None)


def converted(model: torch.nn.Module, client: embedserve.Client, job: Job, **options: Any) -> Train:
    model = convert(copy.deepcopy(model), client, job, optimizer=embedserve.SGD(_RATE), **options)
    return _trainer(model, [job.optimizer(), torch.optim.SGD(model.parameters(), _RATE)], job.flush)


def _trainer(
    model: torch.nn.Module, optimizers: list[torch.optim.Optimizer], flush: Callable[[], None]
) -> Train:
    lengths = torch.ones(_TABLES * _BATCH, dtype=torch.int32)

    def train(batches: Sequence[Any]) -> None:
        for dense, keys, labels in batches:
            logits = model(dense, KeyedJaggedTensor(_FEATURES, keys, lengths=lengths))
            torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()  # type: ignore[no-untyped-call]
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        flush()

    return train


def _round(subjects: dict[str, Train], batches: Sequence[Any]) -> dict[str, float]:
    """Milliseconds per step."""
    times = {}
    for name, train in subjects.items():
        began_s = time.perf_counter()
        train(batches)
        times[name] = 1000 * (time.perf_counter() - began_s) / len(batches)
    return times


if __name__ == "__main__":
    sys.exit(main())
