import numpy as np
import pytest

from embedserve.core.dtypes import DTYPES
from embedserve.engine.table.digest import digest_rows
from tests.support.model import row_hash


@pytest.mark.parametrize("dtype", DTYPES.values())
def test_the_digest_is_the_sum_of_mmh3_hashes_at_every_length_of_tail(dtype):
    rng = np.random.default_rng(0)
    for dim in [*range(1, 18), 64, 1001]:
        keys = rng.integers(-(2**63), 2**63, 20)
        rows = np.frombuffer(rng.bytes(20 * dim * dtype.itemsize), dtype).reshape(20, dim)
        expected = sum(row_hash(int(key), row) for key, row in zip(keys, rows, strict=True))
        assert digest_rows(keys, rows) == expected % 2**128


def test_no_rows_have_the_digest_zero():
    assert digest_rows(np.empty(0, np.int64), np.empty((0, 3), np.float32)) == 0
