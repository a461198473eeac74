"""The zeros that a table's next optimizer starts from."""

from embedserve.core.dtypes import FLOAT32
from embedserve.core.limits import KIB, MIB
from embedserve.engine.device.interface import Device

_PAGE_BYTES, _STEP_BYTES = 4 * KIB, 2 * MIB


class NextState:
    """Raises MemoryError if the device has no room for it."""

    def __init__(self, device: Device, width: int, slot_count: int) -> None:
        self.column = device.column(width, FLOAT32)
        self.column.grow(slot_count)
        self.width, self.size_bytes = width, 4 * width * slot_count
        self._touched_bytes = 0

    def touch(self) -> bool:
        """Have the host map a little more of it. Returns whether all is mapped.

        Left to the first push, whose rows are spread over all pages, that would hold up the shard.
        """
        if self.column.host_bytes is None:
            return True
        start, self._touched_bytes = self._touched_bytes, self._touched_bytes + _STEP_BYTES
        self.column.host_bytes.reshape(-1)[start : self._touched_bytes : _PAGE_BYTES] = 0
        return self._touched_bytes >= self.size_bytes
