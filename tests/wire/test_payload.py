"""The hand-cut payload agrees with protobuf, whatever the bytes."""

import numpy as np
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from embedserve.core.errors import InvalidArgument
from embedserve.v1.rows_pb2 import LookupRequest
from embedserve.wire.messages.payload import PayloadLayout, pack, parse

fields = st.one_of(
    st.binary(max_size=200).map(lambda data: LookupRequest(payload=data).SerializeToString()),
    st.integers(1, 2**64 - 1).map(lambda number: LookupRequest(id=number).SerializeToString()),
    st.binary(max_size=3),
)


@given(st.lists(fields, max_size=4).map(b"".join))
def test_parsing_agrees_with_protobuf(data):
    try:
        reference = LookupRequest.FromString(data)
        expected = reference.id, reference.payload
    except DecodeError:
        expected = None
    try:
        message, payload = parse(LookupRequest, data)
        actual = message.id, bytes(payload)
    except InvalidArgument:
        actual = None
    assert actual == expected


@given(st.lists(st.integers(0, 70_000), min_size=1, max_size=4))
def test_protobuf_reads_what_is_packed_and_it_is_aligned(sizes):
    arrays = [np.full(size, index + 1, np.uint8) for index, size in enumerate(sizes)]
    request, layout = LookupRequest(id=3), PayloadLayout()
    for array in arrays:
        layout.place(array.nbytes, request.reads.add().packed_keys)
    data = b"".join(pack(arrays, request.SerializeToString()))
    decoded = LookupRequest.FromString(data)
    payload_start = len(data) - request.ByteSize() - len(decoded.payload)
    for array, read in zip(arrays, decoded.reads, strict=True):
        offset, length = read.packed_keys.offset, read.packed_keys.length
        assert decoded.payload[offset : offset + length] == array.tobytes()
        assert (payload_start + offset) % 16 == 0
