"""torch's own modules, started from a table's rows, as the reference."""

import torch
from torch import nn

ROWS, DIM, RATE = 12, 5, 0.1
FLOAT32_UNIT_ROUNDOFF = 2**-24


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ROWS, DIM, padding_idx=0)
        self.history = nn.EmbeddingBag(ROWS, DIM, mode="mean", padding_idx=1)
        self.top = nn.Linear(DIM, 1)

    def forward(self, given):
        return self.top(self.items(given[:, 0]) * self.history(given[:, 1:])).sin().mean()


def rows_of(table):
    return torch.tensor(table.get(range(ROWS)))


def twin_of(table, kind=torch.nn.Embedding, **options):
    return kind.from_pretrained(rows_of(table), freeze=False, **options)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def assert_within_rounding(actual, exact, magnitudes, roundings):
    """`actual` is a float32 sum, in any order, of terms whose absolute values sum to `magnitudes`.

    A term that is rounded n times on its way is off by at most n u / (1 - n u) of itself.
    """
    growth = roundings * FLOAT32_UNIT_ROUNDOFF
    assert (actual.dtype, actual.shape) == (torch.float32, exact.shape)
    excess = (actual - exact).abs() - growth / (1 - growth) * magnitudes
    assert (excess <= 0).all(), f"off by up to {excess.max()} more than rounding explains"


def keys(*shape):
    return torch.randint(ROWS, shape)
