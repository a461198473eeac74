"""A large lookup is charged about what it takes, so that a few of them shut no one out."""

import numpy as np
import pytest

from embedserve.core.catalog import Catalog
from embedserve.core.definition import define_table
from embedserve.core.limits import MAX_REPLY_BYTES
from embedserve.core.reads import Read
from embedserve.server.rpc.large_reads import estimated_bytes, held_bytes
from embedserve.v1.rows_pb2 import LookupRequest
from embedserve.wire.messages.lookups import encode_lookup, lookup_fields


@pytest.mark.parametrize("options", [{}, {"omit_rows": True}])
def test_the_estimate_is_near_what_the_decoded_reads_hold(options):
    catalog = Catalog().create(define_table("t", 16))
    reads = [Read(catalog.tables[0], np.arange(530_000), **options)]
    request = lookup_fields(LookupRequest.FromString(b"".join(encode_lookup(reads))))
    estimate = estimated_bytes(request, catalog.resolve, MAX_REPLY_BYTES)
    assert 0.5 < estimate / held_bytes(reads) < 2
