"""What is checked of scoring rows against queries."""

import torch
from torch import Tensor

from embedserve_kernels.backend import SCORE_BLOCK
from embedserve_kernels.conformance.checks import Setting
from embedserve_kernels.conformance.trial import FLOAT32_ROUNDOFF, Trial
from embedserve_kernels.reference import ReferenceBackend

_ROWS = SCORE_BLOCK + 37


def score_rows(trial: Trial, on: Setting, queries: int, normalize: bool = False) -> None:
    """Some rows are zero or not finite. To be normalized, some are also tiny or huge."""
    source = trial.numbers(on.dtype, _ROWS, on.width)
    source[1], source[2, -1], source[-1, 0], source[-2, 0] = 0, torch.nan, torch.inf, -torch.inf
    if normalize:
        source[3] *= torch.finfo(on.dtype).tiny * 2**20
        source[4] *= torch.finfo(on.dtype).max / 2**10
    operands = (source[: 0 if on.pattern == "empty" else _ROWS], _queries(trial, on, queries))
    scores, peaks = _call(trial, *operands, normalize)
    on_reference = Trial(trial.name, ReferenceBackend(), torch.device("cpu"), trial.random)
    exact, _ = _call(on_reference, *operands, normalize)
    largest_sum = 1.5 * on.width**0.5 if normalize else 1.5**2 * on.width
    trial.expect_near(scores, exact, torch.tensor((on.width + 8) * FLOAT32_ROUNDOFF * largest_sum))
    trial.expect_bits(peaks, scores.amax(2))


def a_score_ignores_its_company(trial: Trial, on: Setting, normalize: bool = False) -> None:
    """Among other rows, at another place and for a lone query, a row must get the same bits."""
    source, queries = trial.numbers(on.dtype, _ROWS, on.width), _queries(trial, on, 19)
    source[6] = 0
    together, _ = _call(trial, source, queries, normalize)
    apart, _ = _call(trial, source[7:30].flip(0), queries[-1:], normalize)
    trial.expect_bits(apart[0, 0, :23].flip(0), together[0, -1, 7:30])


def _queries(trial: Trial, on: Setting, count: int) -> Tensor:
    return trial.numbers(torch.float32, count, on.width)


def _call(trial: Trial, source: Tensor, queries: Tensor, normalize: bool) -> tuple[Tensor, Tensor]:
    shape = (-(-len(source) // SCORE_BLOCK), len(queries))
    results = trial.bits(torch.float32, *shape, SCORE_BLOCK), trial.bits(torch.float32, *shape)
    given = trial.on_device(source, queries, *results)
    trial.backend.score_rows(*given, normalize=normalize)  # type: ignore[attr-defined]
    trial.expect_bits(given[0].cpu(), source)
    trial.expect_bits(given[1].cpu(), queries)
    return given[2].cpu(), given[3].cpu()
