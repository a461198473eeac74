"""The pages of a scan."""

import numpy as np

from embedserve.core.dtypes import FLOAT32, Array, DType, Keys
from embedserve.v1 import rows_pb2
from embedserve.wire.messages.payload import Packer, unpack


def encode_page(
    chunk: tuple[Keys, dict[str, Array]] | None, next_cursor: rows_pb2.ScanCursor | None
) -> bytes:
    page, packer = rows_pb2.ScanResponse(next=next_cursor), Packer()
    if chunk is not None:
        keys, arrays = chunk
        packer.add(keys, page.packed_keys)
        packer.add(arrays["rows"], page.packed_rows, typed=True)
        if "state" in arrays:
            packer.add(arrays["state"], page.packed_state, typed=True)
    return packer.serialize(page)


def decode_page(
    page: rows_pb2.ScanResponse, payload: memoryview, dtype: DType
) -> tuple[Keys, Array, Array]:
    """Keys, rows and state, as arrays of the caller's own, from a page that is not empty."""
    keys = unpack(payload, page.packed_keys, np.dtype(np.int64), "a page", "keys").copy()
    rows = unpack(payload, page.packed_rows, dtype, "a page", "rows").copy()
    state = unpack(payload, page.packed_state, FLOAT32, "a page", "state").copy()
    return keys, rows.reshape(len(keys), -1), state.reshape(len(keys), -1)
