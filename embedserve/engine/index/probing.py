"""The key index's kernels: linear probing over 16-byte entries, four to a cache line.

An entry is (key, word). The word's low half is the slot, 0 in an empty entry, so that no key is
reserved. Its high half stamps the last batch that touched the entry, which finds a batch's distinct
keys at no further cache miss. A key's home is the top bits of its 63-bit hash.

While the index grows, hashes are divided between two arrays of entries. So each kernel acts only on
the keys whose hash is from `low` to `high`, both included.
"""

import numpy as np

from embedserve.core.dtypes import Array, Keys
from embedserve.engine.index.hashing import mix
from embedserve_kernels.cpu.intrinsics import prefetch
from embedserve_kernels.cpu.jit import inline, kernel

KEY, WORD = 0, 1
SLOT_BITS = 0xFFFFFFFF
LAST_HASH = 2**63 - 1
_ENTRY_BYTES = 16
_AHEAD = 24


@inline
def _hash(key: int, salt: int) -> np.int64:
    return np.int64(mix(np.uint64(key ^ salt)) >> np.uint64(1))


@inline
def _prefetch_home(entries: Array, shift: int, hashed: int) -> None:
    home = entries.ctypes.data + (hashed >> shift) * _ENTRY_BYTES
    prefetch(home)
    prefetch(home + 2 * _ENTRY_BYTES)  # probes often run over into the next line


@inline
def hashes_of(entries: Array, shift: int, keys: Keys, salt: int) -> Array:
    """The keys' hashes, padded so that any key can look ahead. The first homes are prefetched."""
    hashes = np.empty(len(keys) + _AHEAD, np.int64)
    for i in range(len(keys)):
        hashes[i] = _hash(keys[i], salt)
    for i in range(_AHEAD):
        hashes[len(keys) + i] = 0
        _prefetch_home(entries, shift, hashes[i])
    return hashes


@inline
def _probe(entries: Array, home: int, key: int) -> int:
    """Where the key is, or the empty entry where it would go."""
    at, mask = np.uint64(home), np.uint64(len(entries) - 1)
    while (entries[at, WORD] != 0) & (entries[at, KEY] != key):
        at = (at + np.uint64(1)) & mask
    return int(np.int64(at))


@inline
def slot_of(entries: Array, shift: int, keys: Keys, hashes: Array, i: int) -> int:
    """The slot of `keys[i]`, or 0, for a kernel that goes through the keys in order."""
    _prefetch_home(entries, shift, hashes[np.uint64(i + _AHEAD)])
    at = _probe(entries, hashes[np.uint64(i)] >> shift, keys[np.uint64(i)])
    slot: int = entries[np.uint64(at), WORD] & SLOT_BITS
    return slot


@kernel
def find(
    entries: Array, shift: int, low: int, high: int, keys: Keys, salt: int, slots: Array
) -> int:
    """Returns how many of its keys have no slot."""
    hashes, absent_count = hashes_of(entries, shift, keys, salt), 0
    for i in range(len(keys)):
        _prefetch_home(entries, shift, hashes[i + _AHEAD])
        if low <= hashes[i] <= high:
            slot = entries[_probe(entries, hashes[i] >> shift, keys[i]), WORD] & SLOT_BITS
            slots[i] = slot
            absent_count += slot == 0
    return absent_count


@kernel
def place(
    entries: Array,
    shift: int,
    low: int,
    high: int,
    keys: Keys,
    salt: int,
    stamp: int,
    free: Array,
    free_count: int,
    slot_count: int,
    out: Array,
    distinct_count: int,
    created_count: int,
) -> tuple[int, int]:
    """Find each key. A new one gets a slot from the end of `free[:free_count]`, or else the next
    from `slot_count` on.

    Fills the rows of `out`, (3, keys): each key's slot, the distinct slots, and the positions at
    which keys were created. Returns how far the last two are filled.
    """
    hashes = hashes_of(entries, shift, keys, salt)
    for i in range(len(keys)):
        _prefetch_home(entries, shift, hashes[i + _AHEAD])
        if not low <= hashes[i] <= high:
            continue
        at = _probe(entries, hashes[i] >> shift, keys[i])
        word = entries[at, WORD]
        if word == 0:
            unused = free_count - created_count
            word = free[unused - 1] if unused > 0 else slot_count - unused
            entries[at, KEY] = keys[i]
            out[2, created_count] = i
            created_count += 1
        slot = word & SLOT_BITS
        entries[at, WORD] = slot | (stamp << 32)
        out[0, i] = out[1, distinct_count] = slot
        distinct_count += (word >> 32) != stamp
    return distinct_count, created_count


@kernel
def remove(
    entries: Array,
    shift: int,
    low: int,
    high: int,
    keys: Keys,
    salt: int,
    slots: Array,
) -> None:
    """Remove each key, writing its slot or 0. Later entries move up, so there are no tombstones."""
    mask = len(entries) - 1
    hashes = hashes_of(entries, shift, keys, salt)
    for i in range(len(keys)):
        _prefetch_home(entries, shift, hashes[i + _AHEAD])
        if not low <= hashes[i] <= high:
            continue
        hole = _probe(entries, hashes[i] >> shift, keys[i])
        slots[i] = entries[hole, WORD] & SLOT_BITS
        if slots[i] == 0:
            continue
        at = (hole + 1) & mask
        while entries[at, WORD] != 0:
            home = _hash(entries[at, KEY], salt) >> shift
            if (at - home) & mask >= (at - hole) & mask:
                entries[hole, KEY], entries[hole, WORD] = entries[at, KEY], entries[at, WORD]
                hole = at
            at = (at + 1) & mask
        entries[hole, WORD] = 0


@kernel
def move(
    entries: Array, shift: int, start: int, end: int, salt: int, grown: Array, grown_shift: int
) -> None:
    """Copy the entries whose home is in [start, end) to `grown`."""
    mask = len(entries) - 1
    at = start
    while at < end or entries[at & mask, WORD] != 0:
        key, word = entries[at & mask, KEY], entries[at & mask, WORD]
        hashed = _hash(key, salt)
        if word != 0 and start <= hashed >> shift < end:
            target = _probe(grown, hashed >> grown_shift, key)  # type: ignore[arg-type]
            grown[target, KEY], grown[target, WORD] = key, word
        at += 1
