"""The requests and pages of a scan."""

from embedserve.core.dtypes import FLOAT32, INT64, Array, DType, Keys
from embedserve.core.scans import Page, ScanCursor, ScanRequest
from embedserve.v1 import rows_pb2
from embedserve.wire.messages.definitions import decode_ref
from embedserve.wire.messages.payload import Encoded, PayloadLayout
from embedserve.wire.messages.tensors import tensor_field, unpack


def decode_scan(request: rows_pb2.ScanRequest) -> ScanRequest:
    cursor = ScanCursor(*(getattr(request.cursor, name) for name in ScanCursor._fields))
    table = decode_ref(request.table)
    options = request.projection, request.with_state
    return ScanRequest(table, *options, cursor, request.abandon, request.scan_id)


def encode_page(page: Page) -> Encoded:
    message = rows_pb2.ScanResponse(next=page.next._asdict() if page.next else None)
    layout, arrays = PayloadLayout(), []
    fields = (message.packed_keys, message.packed_rows, message.packed_state)
    for array, packed in zip((page.keys, page.rows, page.state), fields, strict=True):
        if array is not None:
            layout.place(array.nbytes, packed, None if array is page.keys else array.dtype)
            arrays.append(array)
    return layout.finish(message).pack(arrays)


def decode_page(
    page: rows_pb2.ScanResponse, payload: memoryview, dtype: DType
) -> tuple[Keys, Array, Array]:
    """Keys, rows and state, as arrays of the caller's own, from a page that is not empty."""
    keys = unpack(payload, tensor_field(page.packed_keys), INT64, "a page", "keys").copy()
    rows = unpack(payload, tensor_field(page.packed_rows), dtype, "a page", "rows").copy()
    state = unpack(payload, tensor_field(page.packed_state), FLOAT32, "a page", "state").copy()
    return keys, rows.reshape(len(keys), -1), state.reshape(len(keys), -1)
