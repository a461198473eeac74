"""A large message reads as protobuf would read it, however it is spelled."""

import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embedserve import InvalidArgument, ResourceExhausted
from embedserve.core.definition import TableDefinition
from embedserve.v1.rows_pb2 import LookupRequest, PushRequest, Update
from embedserve.wire.messages.bulky import field_header, leading_id, parse_bulky, varint
from embedserve.wire.messages.lookups import decode_lookup, lookup_fields
from embedserve.wire.messages.pushes import decode_push, push_fields

KEYS = np.random.default_rng(0).integers(-(2**63), 2**63, 40_000) >> np.arange(40_000) % 64


def field(number, content):
    return field_header(number, len(content)) + content


def assert_reads_as_protobuf(data):
    expected, (message, payload) = (
        PushRequest.FromString(data),
        parse_bulky(PushRequest, memoryview(data)),
    )
    assert (message.id, payload, message.ticket) == (expected.id, expected.payload, expected.ticket)
    for update, same in zip(message.updates, expected.updates, strict=True):
        assert (update.table, update.packed_keys) == (same.table, same.packed_keys)
        assert [update.HasField(name) for name in ("bags", "alpha")] == [
            same.HasField(name) for name in ("bags", "alpha")
        ]
        for numbers, listed, dtype in [
            (update.keys, same.keys, np.int64),
            (update.columns, same.columns, np.int32),
            (update.values, same.values, np.float64),
            (update.bags.offsets, same.bags.offsets, np.int64),
        ]:
            assert len(numbers) == len(listed)
            assert np.array(numbers, dtype).tobytes() == np.array(listed[:], dtype).tobytes()


PARTS = [
    Update(keys=KEYS.tolist()).SerializeToString(),
    b"".join(b"\x18" + varint(key % 2**64) for key in KEYS[:20_000].tolist()),
    Update(values=KEYS.tolist()).SerializeToString(),
    b"".join(b"\x29" + struct.pack("<d", key) for key in KEYS[:9_000]),
    Update(columns=[-1, 0, 2**31 - 1], alpha=0).SerializeToString(),
    Update(bags={"offsets": [0, 300]}, table={"name": "a"}).SerializeToString(),
    Update(bags={}, table={"id": 4}, packed_keys={"length": 8}).SerializeToString(),
    b"\x98\x00\x05",  # a key whose tag is longer than it need be
    b"\x1d1234",  # keys of the wrong type, which count as unknown
    field(99, bytes(100_000)),
]


@given(st.lists(st.lists(st.sampled_from(range(len(PARTS))), max_size=4), max_size=2))
def test_any_order_of_any_spellings(updates):
    encoded = [field(3, b"".join(PARTS[part] for part in parts)) for parts in updates]
    last = PushRequest(id=7, payload=b"late", ticket={"sequence": 2}).SerializeToString()
    assert_reads_as_protobuf(b"".join([field(1, b"early"), *encoded, last]))


@pytest.mark.parametrize(
    "update", [field(3, b"\x01\x80"), field(3, b"\x80" * 70_000), field(5, bytes(12)), b"\x1a\x09"]
)
def test_what_protobuf_refuses_is_refused(update):
    with pytest.raises(InvalidArgument, match="the message is not a"):
        (update,) = parse_bulky(PushRequest, memoryview(field(3, update)))[0].updates
        np.array(update.keys, np.int64), np.array(update.values, np.float64)


def test_countless_fields_and_a_huge_name_are_refused_under_their_id():
    countless = memoryview(field(1, b"payload") + b"\x10\x07" + field(3, b"") * 200_000)
    with pytest.raises(ResourceExhausted, match="at most 4096 batches"):
        parse_bulky(LookupRequest, countless)
    with pytest.raises(InvalidArgument, match="a Read has too much in its table"):
        parse_bulky(LookupRequest, memoryview(field(3, field(1, field(1, b"n" * 70_000)))))
    assert leading_id(countless) == 7


@pytest.mark.parametrize(
    ("kind", "convert", "decode", "batch"),
    [
        (LookupRequest, lookup_fields, decode_lookup, field(2, bytes(2**22))),
        (LookupRequest, lookup_fields, decode_lookup, field(8, field(1, bytes(2**22)))),
        (PushRequest, push_fields, decode_push, b"\x10\x03" + field(3, bytes(2**22))),
    ],
    ids=["keys", "offsets", "deletions"],
)
def test_too_many_numbers_are_refused_before_they_are_decoded(kind, convert, decode, batch):
    data = memoryview(field(3, batch))
    tracemalloc.start()
    try:
        message, payload = parse_bulky(kind, data)
        with pytest.raises(ResourceExhausted, match=f"of {2**24}"):
            decode(convert(message), payload, lambda _: TableDefinition("t", 1), 2**24)
        assert tracemalloc.get_traced_memory()[1] < len(data)
    finally:
        tracemalloc.stop()
