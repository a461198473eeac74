"""A shard remembers the shapes of its requests, which must never stand in for their contents."""

import numpy as np
import pytest

from embedserve import InvalidArgument, Normal, NotFound
from embedserve.core.hashing import shard_of
from embedserve.v1.rows_pb2 import LookupRequest

pytestmark = pytest.mark.routes("direct")

_ALL = np.arange(300)
KEYS = _ALL[shard_of(_ALL, 3) == 0]
ROWS = np.arange(4 * len(KEYS), dtype=np.float32).reshape(-1, 4)


@pytest.fixture
def table(new_table):
    table = new_table(4, key_limit=int(KEYS[-1]))
    table.set(KEYS[:-1], ROWS[:-1])
    return table


def test_each_has_its_own_keys_and_bags(table):
    for first in range(1, 6):
        keys, rows = KEYS[first : first + 6], ROWS[first : first + 6]
        assert (table.get(keys) == rows).all()
        sums = [rows[:first].sum(0), rows[first:].sum(0)]
        assert (table.pool(keys, [0, first]) == sums).all()


@pytest.mark.parametrize("dim", [3, 8])
@pytest.mark.parametrize("missing", ["initial", "zeros"])
def test_absent_keys_and_other_types_read_as_they_did_the_first_time(
    client, new_table, dim, missing
):
    tables = [new_table(dim, dtype, initializer=Normal()) for dtype in ("bfloat16", "float32")]
    for table in tables:
        table.add(KEYS[:9], np.ones((9, dim)))
    for keys in (KEYS[:4], KEYS[7:11], KEYS[20:24]):
        for _ in range(3):
            rows = client.get_many({table.name: keys for table in tables}, missing=missing)
            for table in tables:
                unplanned, _ = table.get(keys, missing=missing, return_found=True)
                assert rows[table.name].tobytes() == unplanned.tobytes()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "options", [{"weights": ROWS[:4, 1]}, {"mode": "mean"}, {"projection": "p"}]
)
def test_bags_pool_as_they_did_the_first_time(new_table, dtype, options):
    table = new_table(4, dtype, initializer=Normal())
    table.set(KEYS[:9], ROWS[:9])
    table.set_projection("p", np.ones((4, 3)))
    for keys in (KEYS[:4], KEYS[7:11]):  # all with rows, and some without
        rows = table.get(keys, projection=options.get("projection"), return_found=True)[0]
        terms = rows.astype(np.float32) * options.get("weights", np.ones(4, np.float32))[:, None]
        expected = (terms[::2] + terms[1::2]) / (2 if "mode" in options else 1)
        for _ in range(4):
            np.testing.assert_allclose(table.pool(keys, [0, 2], **options), expected, rtol=1e-6)


def test_each_is_checked_and_sees_its_table_as_it_now_is(table, client, raw):
    def look_up(keys):
        read = {"table": {"name": table.name}, "packed_keys": {"length": 16}}
        request = LookupRequest(payload=keys.tobytes(), reads=[read])
        (reply,) = port.rows.LookupStream(iter([request]))
        return reply.error.reason or reply.payload[reply.results[0].packed_rows.offset :]

    with raw.shard(0, "stream_port") as port:
        assert [look_up(KEYS[:2]) for _ in range(3)] == [ROWS[:2].tobytes()] * 3
        assert look_up(KEYS[-2:]) == look_up(KEYS[:1]) == InvalidArgument.reason
        table.drop()
        assert look_up(KEYS[:2]) == NotFound.reason
        client.create_table(table.name, dim=3)
        assert look_up(KEYS[:2]) == bytes(24)
