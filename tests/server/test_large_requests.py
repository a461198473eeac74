"""Requests that a server takes in steps give what small ones give."""

import asyncio
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from embedserve import SGD, Normal
from embedserve.core.catalog import Catalog
from embedserve.core.definition import define_table
from embedserve.core.hashing import shard_of
from embedserve.core.reads import Read
from embedserve.engine.device.cpu import CpuDevice
from embedserve.engine.settings import EngineSettings
from embedserve.engine.shard import ShardEngine
from embedserve.server.metrics.requests import RequestMetrics
from embedserve.server.shard.rows import ShardRows
from embedserve.v1 import common_pb2
from embedserve.v1.rows_pb2 import ContainsRequest, LookupRequest, PushRequest
from embedserve.v1.tables_pb2 import DescribeTableRequest
from embedserve.wire.messages.lookups import encode_lookup, parse_lookup
from embedserve.wire.messages.replies import decode_results, parse_reply
from tests.support.raw import RawClient, failure

_ALL = np.arange(3_000)
KEYS = _ALL[shard_of(_ALL, 3) == 0]
ROWS = np.random.default_rng(0).normal(size=(len(KEYS), 2)).astype(np.float32)
MANY = np.random.default_rng(1).integers(len(KEYS), size=600_000)  # over two rounds


@pytest.fixture
def table(new_table):
    table = new_table(2, deterministic=True)
    table.set(KEYS[1:], ROWS[1:])
    return table


@pytest.fixture(params=["gateway", "shard"])
def rows(request, raw):
    address = raw.address if request.param == "gateway" else raw.shard(0).address
    with RawClient(address, options=[("grpc.max_receive_message_length", -1)]) as port:
        yield port.rows


def rows_of(positions):
    return ROWS[positions] * (positions > 0)[:, None]


def test_plain_rows_and_masks_beside_packed_ones(table, rows):
    named, keys = {"table": {"name": table.name}}, KEYS[MANY].tolist()
    packed = named | {"packed_keys": {"length": 16}}
    reads = [packed, named | {"keys": keys, "with_found": True}, packed]
    request = LookupRequest(id=5, payload=KEYS[1:3].tobytes(), reads=reads)
    for replies in ([rows.Lookup(request)], list(rows.LookupStream(iter([request])))):
        results = [result for reply in replies for result in reply.results]
        assert {reply.id for reply in replies} == {5}
        assert [results[0].read, results[-1].read] == [0, 2]
        assert replies[-1].payload[results[-1].packed_rows.offset :] == ROWS[1:3].tobytes()
        assert np.array_equal(np.concatenate([r.rows for r in results]), rows_of(MANY).ravel())
        assert np.array_equal(np.concatenate([r.found for r in results]), MANY > 0)
    assert np.array_equal(rows.Contains(ContainsRequest(**named, keys=keys)).found, MANY > 0)


def test_a_missing_key_is_named_by_its_place_in_the_whole(table, rows):
    keys = [int(KEYS[1])] * 500_000 + [int(KEYS[0])]
    read = {"table": {"name": table.name}, "keys": keys, "missing": "MISSING_ERROR"}
    assert "keys[500000] is" in failure(rows.Lookup, LookupRequest(reads=[read]))[1]


@pytest.mark.parametrize("mean", [False, True])
def test_bags_of_any_size_are_added_in_order(table, rows, mean):
    offsets = [0, 0, 3, 300_000, 300_000, 450_000, 600_000]
    weights = np.ones(len(MANY), np.float32) if mean else ROWS[MANY, 1]
    bags = {"offsets": offsets, "weights": [] if mean else weights.tolist()}
    read = {"table": {"name": table.name}, "keys": KEYS[MANY].tolist(), "bags": bags, "mean": mean}
    terms = np.split(rows_of(MANY) * weights[:, None], offsets[1:-1])
    sums = [np.vstack([0 * ROWS[0], each]).cumsum(0)[-1] for each in terms]
    sizes = np.maximum(np.diff(offsets), 1).astype(np.float32)[:, None] if mean else 1
    (result,) = rows.Lookup(LookupRequest(reads=[read])).results
    assert np.array_equal(result.rows, (np.array(sums) / sizes).ravel())


def test_a_bulky_push_is_not_overtaken_on_its_stream(table, rows):
    def setting(request_id, count, value):
        update = {"table": {"name": table.name}, "operation": "OPERATION_SET"}
        update |= {"keys": [int(KEYS[1])] * count, "values": [value] * 2 * count}
        return PushRequest(id=request_id, updates=[update])

    replies = rows.PushStream(iter([setting(1, 800_000, 1), setting(2, 1, 2)]))
    assert {reply.id: reply.error.message for reply in replies} == {1: "", 2: ""}
    assert table.get(KEYS[1:2]).tolist() == [[2, 2]]


def test_the_gradients_of_very_many_bags_reach_every_shard(new_table, raw):
    table, count = new_table(512, optimizer=SGD(1)), 9_000
    keys, offsets = np.arange(2 * count) % 7, np.arange(0, 2 * count + 1, 2)
    gradients = np.repeat(np.arange(count, dtype=np.float32) % 5, 512)
    update = {"table": {"name": table.name}, "operation": "OPERATION_GRADIENTS"}
    update |= {"keys": keys.tolist(), "bags": {"offsets": offsets.tolist()}}
    update |= {"packed_values": {"length": gradients.nbytes}}
    raw.rows.Push(PushRequest(payload=gradients.tobytes(), updates=[update]))
    sums = np.bincount(keys, np.arange(2 * count) // 2 % 5)
    assert (table.get(range(7)) == -sums[:, None]).all()


@pytest.mark.parametrize("what", ["keys", "offsets", "weights", "columns"])
def test_a_packed_field_of_another_type_is_refused(new_table, raw, what):
    table = new_table(1, optimizer=SGD(1))
    other = common_pb2.DATA_TYPE_INT32 if what == "weights" else common_pb2.DATA_TYPE_FLOAT32
    packed = {f"packed_{what}": {"length": 8, "dtype": other}}
    update = {"table": {"name": table.name}, "keys": [3, 4], "values": [1, 1]}
    if what in ("keys", "columns"):
        update |= packed | {"operation": "OPERATION_ADD_ELEMENTS"}
    else:
        update |= {"operation": "OPERATION_GRADIENTS", "bags": packed}
    code, message = failure(raw.rows.Push, PushRequest(payload=bytes(8), updates=[update]))
    assert (code, f"packed {what} are always" in message) == ("INVALID_ARGUMENT", True)


def test_a_huge_first_field_is_not_taken_for_a_payload(raw):
    refusal = failure(raw.tables.DescribeTable, DescribeTableRequest(table={"name": "n" * 70_000}))
    assert refusal == ("INVALID_ARGUMENT", "a DescribeTableRequest has too much in its table")


class Shard:
    """A shard's rows without a port, and a table whose projection is far narrower than its rows."""

    def __init__(self):
        self.engine = ShardEngine.open(EngineSettings(), CpuDevice())
        self.rows = ShardRows(self.engine, RequestMetrics())
        self.engine.install(Catalog().create(define_table("t", 1_024, initializer=Normal())), {})
        self.project(1)

    @property
    def table(self):
        return self.engine.store.catalog.tables[0]

    def project(self, scale):
        matrices = {(self.table.id, "p"): scale * np.eye(1_024, 2, dtype=np.float32)}
        self.engine.install(self.engine.store.catalog.set_projection(self.table, "p", 2), matrices)

    async def look_up(self, keys):
        read = Read(replace(self.table, version=0), keys, projection="p")
        answer = self.rows.look_up(*parse_lookup(b"".join(encode_lookup([read]))), None)
        (reply,) = answer if isinstance(answer, list) else await answer.answer
        return decode_results([read], *parse_reply(b"".join(reply)))[0].rows


def test_initial_rows_are_projected_in_bounded_memory():
    shard, keys = Shard(), np.arange(30_000)
    expected = shard.engine.read([Read(shard.table, keys[::1_000].copy())])[0].rows[:, :2]
    tracemalloc.start()
    try:
        (result,) = shard.engine.read([Read(shard.table, keys, projection="p")])
        assert tracemalloc.get_traced_memory()[1] < len(keys) * 4 * 1_024 / 3
    finally:
        tracemalloc.stop()
    assert np.array_equal(result.rows[::1_000], expected)


def test_others_get_in_during_a_long_read_which_shows_one_version():
    async def interleave():
        long = asyncio.ensure_future(shard.look_up(keys))
        while not shard.engine.store.meter.rows_read:  # noqa: ASYNC110
            await asyncio.sleep(0)
        short = await shard.look_up(keys[:1])
        assert shard.engine.store.meter.rows_read < len(keys)
        with shard.engine.lock:
            shard.project(2)
        assert (await long == 2 * short).all() and short.all()

    shard, keys = Shard(), np.zeros(30_000, np.int64)
    asyncio.run(interleave())
