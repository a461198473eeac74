"""Warnings about settings that are allowed, but seldom meant."""

import warnings

from embedserve.core.definition import TableDefinition


class RoundingWarning(RuntimeWarning):
    pass


def warn_of_lost_steps(table: TableDefinition) -> None:
    if table.optimizer and table.numpy_dtype.itemsize == 2 and table.rounding is None:
        warnings.warn(
            f"{table} rounds each optimizer step to the nearest {table.dtype}, so small steps are "
            'lost. Set its rounding to "stochastic" to keep them, or to "nearest" to accept that',
            RoundingWarning,
            stacklevel=1,
        )
