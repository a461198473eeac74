"""Slots in the order of their last writes: a circular list through slot 0, oldest first."""

import numpy as np

from embedserve.core.dtypes import Array, Positions
from embedserve.engine.device.host import HostArray
from embedserve.engine.index.stamps import STAMPS_PER_MS
from embedserve_kernels.cpu.intrinsics import prefetch
from embedserve_kernels.cpu.jit import inline, kernel

# A node is two 32-bit links, then a stamp, which is 0 while the slot is not in the list.
_EARLIER, _LATER, _STAMP = 0, 1, 1
_NODE_BYTES = 16
_AHEAD = 16


class Recency:
    def __init__(self) -> None:
        self._nodes = HostArray(np.dtype(np.int64), (2,))
        self._last_stamp = 0
        self._is_linked = True

    def grow(self, slots: int) -> None:
        self._nodes.grow(slots)

    def touch(self, distinct: Positions, time_ms: int) -> None:
        self._last_stamp = max(self._last_stamp + 1, time_ms * STAMPS_PER_MS)
        _restamp(*self._linked(), distinct, self._last_stamp)

    def remove(self, distinct: Positions) -> None:
        if self._is_linked:
            _restamp(*self._linked(), distinct, 0)
        else:  # so that one sort serves a whole load
            self._nodes.array[distinct, _STAMP] = 0

    def oldest(self, at_least: int, before_ms: int, at_most: int) -> Positions:
        """The first `at_least` slots, and any more that were last written before `before_ms`."""
        out = np.empty(at_most, np.int64)
        return out[: _walk(*self._linked(), at_least, before_ms * STAMPS_PER_MS, out)]

    def oldest_ms(self) -> float:
        """When the least recently written slot was, or infinity if there is none."""
        nodes, links = self._linked()
        slot = links[0, _LATER]
        return int(nodes[slot, _STAMP]) // STAMPS_PER_MS if slot else np.inf

    def cap(self, now_ms: int) -> None:
        """Take the slots that a wrong clock has dated in the future as written now."""
        if self._last_stamp > (latest := now_ms * STAMPS_PER_MS):
            stamps = self._linked()[0][:, _STAMP]
            stamps[stamps > latest] = self._last_stamp = latest

    def stamps(self, slots: Positions) -> Array:
        return np.asarray(self._nodes.array[slots, _STAMP])

    def load(self, slots: Positions, stamps: Array) -> None:
        """Take in saved stamps, in any order."""
        self._nodes.array[slots, _STAMP] = stamps
        self._last_stamp = max(self._last_stamp, int(stamps.max()))
        self._is_linked = False

    def _linked(self) -> tuple[Array, Array]:
        nodes = self._nodes.array
        links = nodes.view(np.uint32)
        if not self._is_linked:
            listed = nodes[:, _STAMP].nonzero()[0]
            ring = np.concatenate([[0], listed[nodes[listed, _STAMP].argsort()]])
            links[ring, _EARLIER], links[ring, _LATER] = np.roll(ring, 1), np.roll(ring, -1)
            self._is_linked = True
        return nodes, links


@inline
def _prefetch_node(nodes: Array, slot: int) -> None:
    prefetch(nodes.ctypes.data + np.int64(slot) * _NODE_BYTES)


@kernel
def _restamp(nodes: Array, links: Array, slots: Positions, stamp: int) -> None:
    """Unlink each slot, and unless `stamp` is 0, link it in again as the latest."""
    for i in range(len(slots)):
        if i + 2 * _AHEAD < len(slots):
            _prefetch_node(nodes, slots[i + 2 * _AHEAD])
            _prefetch_node(nodes, links[slots[i + _AHEAD], _EARLIER])
            _prefetch_node(nodes, links[slots[i + _AHEAD], _LATER])
        slot = slots[i]
        if nodes[slot, _STAMP]:
            earlier, later = links[slot, _EARLIER], links[slot, _LATER]
            links[earlier, _LATER], links[later, _EARLIER] = later, earlier
        nodes[slot, _STAMP] = stamp
        if stamp:
            latest = links[0, _EARLIER]
            links[slot, _EARLIER], links[slot, _LATER] = latest, 0
            links[latest, _LATER] = links[0, _EARLIER] = slot


@kernel
def _walk(nodes: Array, links: Array, at_least: int, before: int, out: Positions) -> int:
    count, slot = 0, links[0, _LATER]
    while slot and count < len(out) and (count < at_least or nodes[slot, _STAMP] < before):
        out[count] = slot
        count += 1
        slot = links[slot, _LATER]
    return count
