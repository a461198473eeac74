"""The one shape of batch that the timed scenarios push."""

import numpy as np

from embedserve import Table

ROWS, DIM = 4_096, 64
VALUES = np.random.default_rng(0).standard_normal((ROWS, DIM), np.float32)


def fill(table: Table, rows: int) -> None:
    """Add to each of the first `rows` keys once, pipelined."""
    with table.writer() as writer:
        for first in range(0, rows, ROWS):
            keys = np.arange(first, min(first + ROWS, rows))
            writer.add(keys, VALUES[: len(keys)])
