"""The map from 64-bit keys to slots in dense arrays. It lives on the host, whatever the device."""

import secrets
from dataclasses import dataclass

import numpy as np

from embedserve.core.dtypes import Array, Keys, Mask, Positions
from embedserve.core.errors import ResourceExhausted
from embedserve.core.limits import MAX_ROWS_PER_SHARD
from embedserve.engine.device.host import HostArray
from embedserve.engine.index import probing

# Slot 0 belongs to no key. Its rows stay zero, so that a gather needs no branch for absent keys.
ABSENT = 0

_INT64 = np.dtype(np.int64)
_NONE = np.empty(0, _INT64)
_LAST_STAMP = 2**31 - 1
_FIRST_BITS = 6
_GROW_AT_LOAD = 0.65
# Moving eight entries for each key written ends a growth before the load passes 0.65 + 1/8.
_MOVED_PER_KEY = 8
_MOVED_AT_LEAST = 16_384


@dataclass(slots=True)
class Placement:
    slots: Positions  # of each key
    distinct: Positions  # those slots, once each
    created: Positions  # in the batch, of each new key's first appearance


class _Entries:
    def __init__(self, bits: int) -> None:
        self.capacity = 1 << bits
        self.shift = 63 - bits
        memory = HostArray(_INT64, (2,))
        memory.grow(self.capacity)
        self.array = memory.array[: self.capacity]


class KeyIndex:
    """Grows a little with each write instead of all at once, so that no request stalls on it."""

    def __init__(self) -> None:
        self._salt = secrets.randbits(63)  # so that no choice of keys makes long probes
        self._entries = _Entries(_FIRST_BITS)
        self._grown: _Entries | None = None
        self._moved = 0  # homes below this one are in `_grown`
        self._stamp = 0
        self._keys = HostArray(_INT64)
        self._live = HostArray(np.dtype(np.bool_))
        self._free = HostArray(_INT64)
        self.key_count = self.free_count = 0
        self.slot_count = 1
        self._note_halves()

    def __len__(self) -> int:
        return self.key_count

    @property
    def size_bytes(self) -> int:
        entries = sum(array.nbytes for array, *_ in self._halves)
        return entries + 9 * self.slot_count + 8 * self.free_count

    @property
    def slot_capacity(self) -> int:
        """How many slots may be in use without another `reserve`."""
        return len(self._keys.array)

    def keys_at(self, slots: Positions) -> Keys:
        return self._keys.array.take(slots)

    def keys_in(self, slots: slice) -> Keys:
        """A view, which must be gone before the index grows. A free slot has any key."""
        return self._keys.array[slots]

    def live_slots(self) -> Mask:
        """A copy of the mask of the slots in use."""
        return self._live.array[: self.slot_count].copy()

    def live_between(self, start: int, end: int) -> Positions:
        """The slots in use in that range."""
        return start + self._live.array[start : min(end, self.slot_count)].nonzero()[0]

    def reserve(self, key_count: int) -> int:
        """Make room for so many new keys. Returns the number of slots that may then be in use."""
        wanted = len(self) + key_count
        if wanted > MAX_ROWS_PER_SHARD:
            raise ResourceExhausted(
                f"a shard holds at most {MAX_ROWS_PER_SHARD} rows of a table",
                limit="rows_per_shard",
            )
        if wanted > _GROW_AT_LOAD * (self._grown or self._entries).capacity:
            self._move(self._entries.capacity)
            self._grown = _Entries(int(wanted / _GROW_AT_LOAD).bit_length())
            self._note_halves()
        slots = max(self.slot_count, wanted + 1)
        for array in (self._keys, self._live, self._free):
            array.grow(slots)
        return slots

    def find(self, keys: Keys) -> Positions:
        """Each key's slot, or ABSENT."""
        return self.find_and_count(keys)[0]

    def find_and_count(self, keys: Keys) -> tuple[Positions, int]:
        """Each key's slot, and how many of the slots are ABSENT."""
        slots, absent_count = np.empty(len(keys), _INT64), 0
        for half in self._halves:
            absent_count += probing.find(*half, keys, self._salt, slots)
        return slots, absent_count

    def place(self, keys: Keys) -> Placement:
        """Find each key, giving a slot to those without one. `reserve` comes first."""
        if self._grown:
            self._move(max(_MOVED_AT_LEAST, _MOVED_PER_KEY * len(keys)))
        if self._stamp == _LAST_STAMP:
            self._clear_stamps()
        stamp = self._stamp = self._stamp + 1
        spare = self._free.array, self.free_count, self.slot_count
        out, counts = np.empty((3, len(keys)), _INT64), (0, 0)
        for half in self._halves:
            counts = probing.place(*half, keys, self._salt, stamp, *spare, out, *counts)
        if not counts[1]:
            return Placement(out[0], out[1, : counts[0]], _NONE)
        placement = Placement(out[0], out[1, : counts[0]], out[2, : counts[1]])
        self._occupy(placement.slots[placement.created], keys[placement.created])
        return placement

    def remove(self, keys: Keys) -> Positions:
        """Forget the keys, and return the slots that this frees."""
        slots = np.empty(len(keys), _INT64)
        for half in self._halves:
            probing.remove(*half, keys, self._salt, slots)
        freed: Positions = slots[slots != ABSENT]
        self._live.array[freed] = False
        self._free.array[self.free_count : self.free_count + len(freed)] = freed
        self.free_count += len(freed)
        self.key_count -= len(freed)
        return freed

    def check_integrity(self) -> None:
        live = self.live_slots().nonzero()[0]
        free = self._free.array[: self.free_count]
        if not np.array_equal(np.sort(np.concatenate([live, free])), range(1, self.slot_count)):
            raise AssertionError("some slot is not exactly one of live and free")
        if not np.array_equal(self.find(self.keys_at(live)), live):
            raise AssertionError("some key does not lead to its slot")

    def _note_halves(self) -> None:
        """List each array of entries, with its shift and the lowest and highest hash in it."""
        boundary = self._moved << self._entries.shift
        self._halves: list[tuple[Array, int, int, int]] = []
        self._halves.append((self._entries.array, self._entries.shift, boundary, probing.LAST_HASH))
        # Entries, shift and salt, for a kernel that probes by itself; None while it grows.
        self.whole: tuple[Array, int, int] | None = (*self._halves[0][:2], self._salt)
        if self._grown:
            self._halves.append((self._grown.array, self._grown.shift, 0, boundary - 1))
            self.whole = None

    def _move(self, home_count: int) -> None:
        old, new = self._entries, self._grown
        if new is None:
            return
        end = min(self._moved + home_count, old.capacity)
        probing.move(old.array, old.shift, self._moved, end, self._salt, new.array, new.shift)
        self._moved = end
        if end == old.capacity:
            self._entries, self._grown, self._moved = new, None, 0
        self._note_halves()

    def _clear_stamps(self) -> None:
        for array, *_ in self._halves:
            array[:, probing.WORD] &= probing.SLOT_BITS
        self._stamp = 0

    def _occupy(self, slots: Positions, keys: Keys) -> None:
        reused = min(len(slots), self.free_count)
        self.key_count += len(slots)
        self.free_count -= reused
        self.slot_count += len(slots) - reused
        self._keys.array[slots] = keys
        self._live.array[slots] = True
