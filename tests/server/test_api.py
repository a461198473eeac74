"""The wire API, through generated stubs with gRPC's default limits."""

import os

import grpc
import numpy as np
import pytest
from google.protobuf import json_format
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from google.rpc import error_details_pb2, status_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from embedserve.v1 import common_pb2
from embedserve.v1.rows_pb2 import LookupRequest, PushRequest, ScanRequest
from tests.support.model import shard_of
from tests.support.raw import failure

KEYS = list(range(1, 9))


def adding(table, /, **changes):
    update = {"table": {"name": table.name}, "operation": "OPERATION_ADD", "keys": KEYS}
    return update | {"values": [1] * len(KEYS) * table.dim} | changes


def ticket(writer, sequence, **fields):
    return {"writer": writer, "sequence": sequence, "last_part": True, "first_sent_ms": 1} | fields


def test_json_through_reflection_alone(raw):
    pool = DescriptorPool(ProtoReflectionDescriptorDatabase(raw.channel))

    def call(service, name, request):
        method = pool.FindServiceByName(f"embedserve.v1.{service}").methods_by_name[name]
        message = json_format.ParseDict(request, GetMessageClass(method.input_type)())
        reply = raw.channel.unary_unary(f"/embedserve.v1.{service}/{name}")(
            message.SerializeToString()
        )
        return json_format.MessageToDict(GetMessageClass(method.output_type).FromString(reply))

    table = {"table": {"name": "json"}}
    call("TableService", "CreateTable", {"table": {"name": "json", "dim": 2}})
    update = {"operation": "OPERATION_ADD", "keys": [7, "-1", 7], "values": [1, 2, 3, 4, 5, 6]}
    call("RowService", "Push", {"updates": [table | update]})
    call("TableService", "SetProjection", table | {"name": "sum", "matrix": [1, 1]})
    reads = [
        table | {"keys": [7, -1, 0], "with_found": True},
        table | {"keys": [7], "projection": "sum"},
    ]
    rows, sums = call("RowService", "Lookup", {"reads": reads})["results"]
    assert (rows["rows"], rows["found"]) == ([6, 8, 3, 4, 0, 0], [True, True, False])
    assert sums["rows"] == [14]
    assert call("RowService", "Contains", table | {"keys": [0, 7]}) == {"found": [False, True]}
    assert call("TableService", "Count", table) == {"rows": "2"}
    call("TableService", "DropTable", table)


def test_the_gateway_and_the_shards_report_health(raw):
    with raw.shard(1) as shard:
        for each in (raw, shard):
            for service in ("", "embedserve.v1.RowService"):
                request = health_pb2.HealthCheckRequest(service=service)
                status = health_pb2_grpc.HealthStub(each.channel).Check(request).status
                assert status == health_pb2.HealthCheckResponse.SERVING


def test_packed_tensors_at_any_offset_and_in_another_type(raw, new_table):
    table = new_table(2)
    keys, values = np.array(KEYS), np.arange(16, dtype=np.float16)
    packed = adding(
        table,
        keys=[],
        values=[],
        packed_keys={"offset": 1, "length": 64},
        packed_values={"offset": 65, "length": 32, "dtype": common_pb2.DATA_TYPE_FLOAT16},
    )
    raw.rows.Push(PushRequest(payload=b"x" + keys.tobytes() + values.tobytes(), updates=[packed]))
    read = {"table": {"name": table.name}, "packed_keys": {"length": 64}}
    reply = raw.rows.Lookup(LookupRequest(payload=keys.tobytes(), reads=[read]))
    rows = reply.results[0].packed_rows
    assert np.frombuffer(reply.payload, "<f4", 16, rows.offset).tolist() == values.tolist()


@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [
        ({"values": [1] * 7}, "INVALID_ARGUMENT", "there are 7 values; expected 8 rows of 1"),
        ({"values": [1] * 7 + [np.inf]}, "INVALID_ARGUMENT", "values[7, 0] is inf"),
        ({"keys": [*KEYS[:7], 100]}, "INVALID_ARGUMENT", "keys[7] is 100"),
        ({"operation": 0}, "INVALID_ARGUMENT", "known operation"),
        ({"operation": 99}, "INVALID_ARGUMENT", "known operation"),
        ({"operation": "OPERATION_DELETE"}, "INVALID_ARGUMENT", "takes no values"),
        ({"operation": "OPERATION_SET", "alpha": 2}, "INVALID_ARGUMENT", "takes no alpha"),
        ({"columns": [0] * 8}, "INVALID_ARGUMENT", "takes no columns"),
        ({"packed_keys": {"length": 8}}, "INVALID_ARGUMENT", "both packed and plain"),
        ({"keys": [], "packed_keys": {"length": 7}}, "INVALID_ARGUMENT", "whole number of int64"),
        (
            {"keys": [], "packed_keys": {"offset": 2**63, "length": 8}},
            "INVALID_ARGUMENT",
            "payload",
        ),
        ({"packed_values": {"dtype": 9}}, "INVALID_ARGUMENT", "no data type 9"),
        ({"table": {"name": "absent"}}, "NOT_FOUND", "there is no table 'absent'"),
    ],
)
def test_a_bad_update_stops_its_whole_push(raw, new_table, changes, status, message):
    table = new_table(1, key_limit=100)
    request = PushRequest(payload=bytes(8), updates=[adding(table), adding(table, **changes)])
    refusal = failure(raw.rows.Push, request)
    assert refusal[0] == status
    assert message in refusal[1]
    assert table.count() == 0


def test_shards_check_again_and_take_only_their_own_keys(raw, new_table):
    table = new_table(1)
    own = [key for key in range(30) if shard_of(key, 3) == 1]
    foreign = next(key for key in range(30) if key not in own)

    def push(keys, value=1):
        return PushRequest(updates=[adding(table, keys=keys, values=[value] * len(keys))])

    with raw.shard(1) as shard:
        assert "is nan" in failure(shard.rows.Push, push(own, np.nan))[1]
        assert "does not belong to shard 1" in failure(shard.rows.Push, push([*own, foreign]))[1]
        stranger = [("embedserve-shard", "another")]
        assert failure(shard.rows.Push, push(own), metadata=stranger)[0] == "UNAVAILABLE"
        assert table.count() == 0
        shard.rows.Push(push(own))
    assert table.contains(own).all()


def test_garbage_is_refused(raw):
    push = raw.channel.unary_unary("/embedserve.v1.RowService/Push")
    assert failure(push, b"\x0a\xff\xff") == (
        "INVALID_ARGUMENT",
        "the message is not a PushRequest",
    )


def test_a_stale_version_has_its_reason_in_the_status_details(raw, new_table):
    table = new_table(1)
    stale = {"id": table.definition.id, "version": table.definition.version}
    table.alter(deterministic=True)
    with pytest.raises(grpc.RpcError) as caught:
        raw.rows.Push(PushRequest(updates=[adding(table) | {"table": stale}]))
    details = dict(caught.value.trailing_metadata())["grpc-status-details-bin"]
    info = error_details_pb2.ErrorInfo()
    status_pb2.Status.FromString(details).details[0].Unpack(info)
    assert (caught.value.code().name, info.reason) == ("FAILED_PRECONDITION", "STALE_TABLE")


def test_a_stream_keeps_order_and_outlives_a_bad_request(raw, new_table):
    table = new_table(1)
    updates = [
        adding(table, operation="OPERATION_SET", values=[2] * 8),
        adding(table, values=[np.nan] * 8),
        adding(table),
        adding(table, operation="OPERATION_MUL", values=[5] * 8),
    ]
    requests = (PushRequest(id=index, updates=[update]) for index, update in enumerate(updates))
    reasons = {reply.id: reply.error.reason for reply in raw.rows.PushStream(requests)}
    assert reasons == {0: "", 1: "INVALID_ARGUMENT", 2: "", 3: ""}
    assert (table.get(KEYS) == 15).all()


def test_a_ticket_applies_a_push_once_and_in_turn(raw, new_table):
    table, writer = new_table(1), os.urandom(16)

    def push(sequence, **fields):
        marked = ticket(writer, sequence, pipelined=True, **fields)
        return PushRequest(updates=[adding(table)], ticket=marked)

    raw.rows.Push(push(1))
    raw.rows.Push(push(1, retry=True))
    assert failure(raw.rows.Push, push(3, follows_unacknowledged=True))[0] == "ABORTED"
    assert (table.get(KEYS) == 1).all()
    for sequence in (2, 3, 2):
        raw.rows.Push(push(sequence, follows_unacknowledged=True))
    assert (table.get(KEYS) == 3).all()


@pytest.mark.parametrize("packed", [True, False])
def test_streamed_replies_fit_the_default_message_limit(raw, new_table, packed):
    table, keys = new_table(1024), np.arange(1500)
    table.set(keys, np.repeat(keys[:, None], 1024, axis=1))
    form = {"packed_keys": {"length": keys.nbytes}} if packed else {"keys": keys.tolist()}
    request = LookupRequest(
        id=5, payload=keys.tobytes(), reads=[{"table": {"name": table.name}} | form]
    )
    replies, seen = list(raw.rows.LookupStream(iter([request]))), []
    for reply in replies:
        (result,) = reply.results
        assert (reply.id, reply.more, result.first_key) == (5, reply is not replies[-1], len(seen))
        rows = np.frombuffer(reply.payload, "<f4", offset=result.packed_rows.offset)
        seen += list((rows if packed else result.rows)[::1024])
    assert len(replies) > 1
    assert seen == keys.tolist()


def test_a_small_request_for_a_huge_reply_is_refused(raw, new_table):
    read = {"table": {"name": new_table(16_384).name}, "keys": [1] * 5000}
    assert failure(raw.rows.Lookup, LookupRequest(reads=[read]))[0] == "RESOURCE_EXHAUSTED"


def test_every_page_of_a_scan_can_be_asked_for_again(raw, new_table):
    table = new_table(1)
    raw.rows.Push(PushRequest(updates=[adding(table)]))
    page, key_bytes = raw.rows.Scan(ScanRequest(table={"name": table.name})), 0
    while page.HasField("next"):
        key_bytes += page.packed_keys.length
        request = ScanRequest(table={"name": table.name}, cursor=page.next)
        page = raw.rows.Scan(request)
        assert not request.cursor.scan or raw.rows.Scan(request) == page
    assert key_bytes == 8 * len(KEYS)


def test_a_ticket_from_the_far_future_is_refused(raw):
    request = PushRequest(ticket=ticket(os.urandom(16), 1, first_sent_ms=2**60))
    assert failure(raw.rows.Push, request)[0] == "INVALID_ARGUMENT"


@pytest.mark.parametrize("allowed", [False, True])
def test_a_shard_leaves_out_repeated_rows_only_if_allowed(raw, new_table, allowed):
    table, keys = new_table(8), np.zeros(600, np.int64)
    read = {"table": {"name": table.name}, "packed_keys": {"length": keys.nbytes}}
    request = LookupRequest(payload=keys.tobytes(), reads=[read | {"allow_places": allowed}])
    with raw.shard(shard_of(0, 3)) as shard:
        (result,) = shard.rows.Lookup(request).results
    sizes = result.packed_rows.length, result.packed_places.length
    assert sizes == ((32, 4 * 600) if allowed else (32 * 600, 0))
