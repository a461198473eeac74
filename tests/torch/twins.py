"""torch's own modules, started from a table's rows, as the reference."""

import torch

ROWS, DIM = 12, 5


def rows_of(table):
    return torch.tensor(table.get(range(ROWS)))


def twin_of(table, kind=torch.nn.Embedding, **options):
    return kind.from_pretrained(rows_of(table), freeze=False, **options)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def keys(*shape):
    return torch.randint(ROWS, shape)
