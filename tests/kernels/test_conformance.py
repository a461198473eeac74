"""The CPU backend passes the conformance suite, and the suite catches backends that are wrong."""

import pytest
import torch

from embedserve_kernels import Backend, conformance
from embedserve_kernels.cpu import CpuBackend, threads
from embedserve_kernels.reference import ReferenceBackend

CPU = torch.device("cpu")
CASES = conformance.cases(extended=True)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_cpu_backend(case):
    case.run(CpuBackend(), CPU)


def test_cpu_backend_with_every_call_split_three_ways(monkeypatch):
    monkeypatch.setattr(threads, "BYTES_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    for case in CASES:
        case.run(CpuBackend(), CPU)


def test_quick_cases_cover_every_operator():
    operators = {name for name in vars(Backend) if not name.startswith("_")} - {"warm_up"}
    assert {case.operator for case in conformance.cases(quick=True)} == operators


class RoundsEveryUpdate(ReferenceBackend):
    def index_add_(self, target, indices, values, **options):
        for i in range(len(indices)):
            super().index_add_(target, indices[i : i + 1], values[..., i : i + 1, :], **options)
        return True


class AddsBackwards(ReferenceBackend):
    def index_add_(self, target, indices, values, **options):
        return super().index_add_(target, indices.flip(0), values.flip(-2), **options)


class HidesOverflow(ReferenceBackend):
    def index_add_(self, *arguments, **options):
        super().index_add_(*arguments, **options)
        return False


class FirstWriterWins(ReferenceBackend):
    def scatter_rows_(self, target, indices, values, **options):
        super().scatter_rows_(target, indices.flip(0), values[: len(indices)].flip(0))


class ClearsOtherRows(ReferenceBackend):
    def gather_matmul_scatter(self, a, b, indices, out, **options):
        super().gather_matmul_scatter(a, b, indices, out.zero_())


@pytest.mark.parametrize(
    ("backend", "name", "deterministic", "caught"),
    [
        (RoundsEveryUpdate(), "index_add[float16,int64,width=43", False, True),
        (AddsBackwards(), "index_add[float32,int64,width=43", True, True),
        (AddsBackwards(), "index_add[", False, False),
        (HidesOverflow(), "overflow_is_reported", False, True),
        (FirstWriterWins(), "scatter_rows[int32,int64,width=43", False, True),
        (ClearsOtherRows(), "gather_matmul_scatter", False, True),
    ],
)
def test_what_the_suite_catches(backend, name, deterministic, caught):
    named = [case for case in conformance.cases() if case.name.startswith(name)]
    chosen = [case for case in named if case.setting.deterministic == deterministic]
    assert chosen
    for case in chosen:
        if caught:
            with pytest.raises(conformance.ConformanceError, match="on backend reference"):
                case.run(backend, CPU)
        else:
            case.run(backend, CPU)
