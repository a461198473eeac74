"""TopK from the protos alone."""

import numpy as np
import pytest

from embedserve.v1.retrieval_pb2 import TopKRequest
from embedserve.v1.retrieval_pb2_grpc import RetrievalServiceStub
from tests.support.ranking import best, small_rows
from tests.support.raw import RawClient, failure

pytestmark = pytest.mark.routes("gateway")

KEYS, ROWS = small_rows(300, 4)
QUERIES = small_rows(2, 4, seed=1)[1]


@pytest.fixture
def table(new_table):
    table = new_table(4)
    table.set(KEYS, ROWS)
    return table.describe()


@pytest.fixture
def raw(server):
    with RawClient(server.address) as raw:
        yield raw


def request_for(table, **fields):
    given = {"table": {"name": table.name}, "queries": QUERIES.ravel(), "query_count": 2, "k": 7}
    return TopKRequest(**given | fields)


def ask(raw, request):
    reply = RetrievalServiceStub(raw.channel).TopK(request, timeout=30)
    pairs = list(zip(reply.keys, reply.scores, strict=True))
    return [pairs[: reply.width], pairs[reply.width :]]


def test_plain_fields_even_when_they_are_bulky(raw, table):
    among = [*KEYS[:100].tolist(), *range(2**40, 2**40 + 20_000)]
    exclude = {"keys": KEYS[:60], "offsets": [0, 20, 60]}
    assert ask(raw, request_for(table, among={"keys": among}, exclude=exclude)) == [
        best(KEYS, ROWS, QUERIES[0], 7, KEYS[:20], among),
        best(KEYS, ROWS, QUERIES[1], 7, KEYS[20:60], among),
    ]
    assert ask(raw, request_for(table, among={})) == [[], []]
    many = request_for(table, queries=np.tile(QUERIES[0], 3000), query_count=3000, k=1)
    assert ask(raw, many)[1] == best(KEYS, ROWS, QUERIES[0], 1) * 2999


def test_the_shards_answers_merge_into_the_gateways(raw, table):
    request = request_for(table, exclude={"keys": KEYS[:99]})
    request.table.id, request.table.version, merged = table.id, table.version, [[], []]
    for shard in range(3):
        with raw.shard(shard) as direct:
            merged = [
                so_far + more for so_far, more in zip(merged, ask(direct, request), strict=True)
            ]
    ranked = [sorted(pairs, key=lambda pair: (-pair[1], pair[0]))[:7] for pairs in merged]
    assert ranked == ask(raw, request) == [best(KEYS, ROWS, q, 7, KEYS[:99]) for q in QUERIES]


def test_a_stream_port_answers_each_request_by_its_id(raw, table):
    requests = [request_for(table, id=5), request_for(table, id=6, k=0)]
    with raw.shard(1, "stream_port") as streams, raw.shard(1) as direct:
        replies = RetrievalServiceStub(streams.channel).TopKStream(iter(requests), timeout=30)
        by_id = {reply.id: reply for reply in replies}
        assert list(by_id[5].keys) == [key for each in ask(direct, requests[0]) for key, _ in each]
    assert by_id[6].error.reason == "INVALID_ARGUMENT"


@pytest.mark.parametrize(
    ("fields", "status", "complaint"),
    [
        ({"k": 0}, "INVALID_ARGUMENT", "k must be at least 1"),
        ({"query_count": 0}, "INVALID_ARGUMENT", "8 numbers; expected 1 of dim 4"),
        ({"queries": [1e39] * 8}, "INVALID_ARGUMENT", "finite in float32"),
        ({"metric": 9}, "INVALID_ARGUMENT", "no metric 9"),
        ({"max_staleness_s": -1}, "INVALID_ARGUMENT", "max_staleness_s"),
        ({"exclude": {"keys": [1], "offsets": [0, 1]}}, "INVALID_ARGUMENT", "none, or 3"),
        ({"among": {"keys": [1], "offsets": [0, 2, 1]}}, "INVALID_ARGUMENT", "offsets[1] is 2"),
        ({"among": {"packed_keys": {"length": 8}}}, "INVALID_ARGUMENT", "payload of 0 bytes"),
        ({"k": 2**32 - 1}, "RESOURCE_EXHAUSTED", "queries times k"),
        ({"query_count": 2**17}, "RESOURCE_EXHAUSTED", "65536 queries"),
    ],
)
def test_bad_requests_are_refused(raw, table, fields, status, complaint):
    got, message = failure(RetrievalServiceStub(raw.channel).TopK, request_for(table, **fields))
    assert got == status
    assert complaint in message
