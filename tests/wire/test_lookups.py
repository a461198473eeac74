"""A reply that leaves out repeated rows, read with protobuf alone."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embedserve.core.definition import define_table
from embedserve.core.reads import Read, Result
from embedserve.engine.table.repeats import without_repeats
from embedserve.v1.rows_pb2 import LookupResponse
from embedserve.wire.messages.replies import encode_replies


def tensor(reply, packed, dtype):
    return np.frombuffer(reply.payload[packed.offset :][: packed.length], dtype)


@given(st.integers(512, 3_000), st.integers(1, 2**32), st.integers(0, 2**32))
def test_places_lead_back_to_every_slot(count, most, seed):
    slots = np.random.default_rng(seed).integers(most, size=count)
    distinct, places = without_repeats(slots, row_bytes=256)
    if places is None:
        assert distinct is slots and most > count // 2
    else:
        assert (distinct[places] == slots).all()
        assert len(distinct) == len(set(slots)) <= 0.75 * count


@pytest.mark.parametrize(("count", "replies", "has_places"), [(600, 1, True), (20_000, 2, False)])
def test_only_a_whole_result_has_places(count, replies, has_places):
    rows, places = np.arange(192, dtype=np.float32).reshape(3, 64), np.arange(count, dtype="i4") % 3
    read = Read(define_table("t", 64), np.zeros(count, int), allows_places=True)
    encoded = encode_replies(1, [read], [Result(rows, places=places)], streamed=True)
    received = []
    for reply in map(LookupResponse.FromString, map(b"".join, encoded)):
        (result,) = reply.results
        sent = tensor(reply, result.packed_rows, np.float32).reshape(-1, 64)
        assert result.HasField("packed_places") == has_places
        received.append(sent[tensor(reply, result.packed_places, "i4")] if has_places else sent)
    assert len(encoded) == replies
    assert (np.concatenate(received) == rows[places]).all()
