"""The order-free sum of MurmurHash3 x64 128 (seed 0) over each row's key and bytes."""

import numpy as np

from embedserve.core.dtypes import Array, Keys
from embedserve_kernels.cpu.jit import inline, kernel

_C1, _C2 = np.uint64(0x87C37B91114253D5), np.uint64(0x4CF5AD432745937F)
_BLOCK_BYTES = 16


def digest_rows(keys: Keys, rows: Array, state: Array | None = None) -> int:
    """These rows' share of a digest. Shares add up, modulo 2**128."""
    if state is not None:
        rows = np.hstack([rows.view(np.uint8), state.view(np.uint8)])
    length = keys.itemsize + rows.shape[1] * rows.itemsize
    # A last block, padded with zeros, holds the hash's tail even where that is empty.
    records = np.zeros((len(keys), (length // _BLOCK_BYTES + 1) * _BLOCK_BYTES), np.uint8)
    records.view(np.int64)[:, 0] = keys
    records[:, keys.itemsize : length] = rows.view(np.uint8)
    low, high = _sum_hashes(records.view(np.uint64), length)
    return int(high) << 64 | int(low)


@inline
def _rotate(x: np.uint64, bits: int) -> np.uint64:
    return (x << np.uint64(bits)) | (x >> np.uint64(64 - bits))


@inline
def _finish(h: np.uint64) -> np.uint64:
    h = (h ^ (h >> np.uint64(33))) * np.uint64(0xFF51AFD7ED558CCD)
    h = (h ^ (h >> np.uint64(33))) * np.uint64(0xC4CEB9FE1A85EC53)
    return h ^ (h >> np.uint64(33))


@kernel
def _sum_hashes(records: Array, length: int) -> tuple[np.uint64, np.uint64]:
    low = high = np.uint64(0)
    tail = records.shape[1] - 2
    for i in range(len(records)):
        h1 = h2 = np.uint64(0)
        for word in range(0, tail + 2, 2):
            h1 ^= _rotate(records[i, word] * _C1, 31) * _C2
            if word < tail:
                h1 = (_rotate(h1, 27) + h2) * np.uint64(5) + np.uint64(0x52DCE729)
            h2 ^= _rotate(records[i, word + 1] * _C2, 33) * _C1
            if word < tail:
                h2 = (_rotate(h2, 31) + h1) * np.uint64(5) + np.uint64(0x38495AB5)
        h1, h2 = h1 ^ np.uint64(length), h2 ^ np.uint64(length)
        h1 += h2
        h1, h2 = _finish(h1), _finish(h2 + h1)
        h1 += h2
        low += h1
        high += h2 + h1 + np.uint64(low < h1)
    return low, high
