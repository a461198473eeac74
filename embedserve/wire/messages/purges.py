"""The request that erases rows."""

from embedserve.core.definition import TableRef
from embedserve.core.dtypes import INT64, Keys
from embedserve.core.errors import InvalidArgument, ResourceExhausted
from embedserve.core.limits import MAX_PURGED_KEYS
from embedserve.v1.tables_pb2 import PurgeRequest
from embedserve.wire.messages.payload import PayloadLayout
from embedserve.wire.messages.tensors import tensor_field, unpack


def encode_purge(table: TableRef, keys: Keys) -> bytes:
    request, layout = PurgeRequest(table=table._asdict()), PayloadLayout()
    layout.place(keys.nbytes, request.packed_keys)
    return b"".join(layout.finish(request).pack([keys]))


def decode_purged_keys(request: PurgeRequest, payload: memoryview) -> Keys:
    """In an array of the caller's own."""
    count = len(request.keys) or request.packed_keys.length // INT64.itemsize
    if count > MAX_PURGED_KEYS:
        raise ResourceExhausted(
            f"a purge has {count} keys; the limit is {MAX_PURGED_KEYS}", limit="purged_keys"
        )
    if request.packed_keys.dtype:
        raise InvalidArgument("a purge: keys are always int64, and take no dtype")
    field = tensor_field(request.packed_keys, request.keys)
    return unpack(payload, field, INT64, "a purge", "keys").copy()
