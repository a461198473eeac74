"""The requests and pages of the change feed, and a follower's copies of them."""

from collections.abc import Sequence

import numpy as np

from embedserve.core.dtypes import FLOAT32, INT64, Array, DType, Keys
from embedserve.core.feed import Change, FeedPage, FeedRequest
from embedserve.v1 import changes_pb2 as pb
from embedserve.v1 import common_pb2
from embedserve.wire.messages.definitions import decode_ref
from embedserve.wire.messages.payload import Encoded, PayloadLayout, dtype_from
from embedserve.wire.messages.tensors import tensor_field, unpack

_OWNER = "a page of changes"


def encode_request(
    requests: Sequence[FeedRequest], *, wait_ms: int = 0, resume: bool = False
) -> pb.ChangesRequest:
    tables = [each._asdict() | {"table": each.table._asdict()} for each in requests]
    return pb.ChangesRequest(tables=tables, wait_ms=wait_ms, resume=resume)


def decode_request(message: pb.ChangesRequest) -> list[FeedRequest]:
    return [
        FeedRequest(
            decode_ref(each.table),
            each.cursor,
            each.projection,
            each.restored_version if each.HasField("restored_version") else None,
            each.same_epoch,
        )
        for each in message.tables
    ]


def encode_pages(pages: Sequence[FeedPage], message: pb.ChangesResponse) -> Encoded:
    """Fills in `message`, which has its other fields."""
    layout, arrays = PayloadLayout(), []
    for index, (change, caught_up) in enumerate(pages):
        if change:
            fields = message.tables.add(index=index, caught_up=caught_up, reset=change.reset)
            fields.cursor, fields.dim = change.cursor, change.rows.shape[1]
            arrays += place_rows(change, fields, layout)
    message.caught_up = all(page.caught_up for page in pages)
    return layout.finish(message).pack(arrays)


def decode_pages(message: pb.ChangesResponse, payload: memoryview, count: int) -> list[FeedPage]:
    """One for each of `count` requests. Their arrays are views of `payload`."""
    pages = [FeedPage(None, caught_up=True)] * count
    for fields in message.tables:
        change = Change(fields.reset, *unpack_rows(fields, payload, fields.dim), fields.cursor)
        pages[fields.index] = FeedPage(change, fields.caught_up)
    return pages


def place_rows(
    change: Change, fields: pb.TableChanges | pb.CopiedRows, layout: PayloadLayout
) -> list[Array]:
    """Returns the arrays to pack."""
    layout.place(change.keys.nbytes, fields.packed_keys)
    layout.place(change.rows.nbytes, fields.packed_rows, change.rows.dtype)
    layout.place(change.deleted.nbytes, fields.packed_deleted)
    return [change.keys, change.rows.reshape(-1), change.deleted]


def unpack_rows(
    fields: pb.TableChanges | pb.CopiedRows, payload: memoryview, dim: int
) -> tuple[Keys, Array, Keys]:
    """Views of the keys, the (keys, dim) rows, and the deleted keys."""
    keys = _unpack(fields.packed_keys, payload, INT64)
    dtype = dtype_from(fields.packed_rows.dtype, FLOAT32, _OWNER)
    rows = _unpack(fields.packed_rows, payload, dtype)
    return keys, rows.reshape(len(keys), dim), _unpack(fields.packed_deleted, payload, INT64)


def encode_matrix(matrix: Array, version: int) -> Encoded:
    message, layout = pb.GetMatrixResponse(version=version), PayloadLayout()
    layout.place(matrix.nbytes, message.packed_matrix, matrix.dtype)
    return layout.finish(message).pack([np.ascontiguousarray(matrix)])


def decode_matrix(
    message: pb.GetMatrixResponse, payload: memoryview, dim: int, dtype: DType
) -> Array:
    return _unpack(message.packed_matrix, payload, dtype).reshape(dim, -1).copy()


def _unpack(packed: common_pb2.Packed, payload: memoryview, dtype: DType) -> Array:
    return unpack(payload, tensor_field(packed), dtype, _OWNER, "tensors")
