"""What the protos tell a direct client, and protos/vectors.json, against the real shards."""

import json
from contextlib import ExitStack

import numpy as np
import pytest

from embedserve import SGD, hash_keys
from embedserve.core.hashing import key_hashes, shard_of
from embedserve.v1 import rows_pb2 as pb
from tests.deploy.tools import ROOT
from tests.support.raw import RawClient, failure

VECTORS = json.loads((ROOT / "protos/vectors.json").read_text())
POOLING = VECTORS["pooling"]


def vectors_table(new_table, deterministic):
    padding_key = int(POOLING["padding_key"])
    table = new_table(POOLING["dim"], deterministic=deterministic, padding_key=padding_key)
    keys, rows = zip(*((int(each["key"]), each["row"]) for each in POOLING["rows"]), strict=True)
    table.set(keys, rows)
    return table


@pytest.fixture
def shards(server):
    with ExitStack() as stack:
        gateway = stack.enter_context(RawClient(server.address))
        yield [stack.enter_context(gateway.shard(i, "stream_port")) for i in range(3)]


def look_up(shard, **read):
    return next(shard.rows.LookupStream(iter([pb.LookupRequest(reads=[read])])))


def test_keys_and_their_shards():
    cases = VECTORS["shards"]["cases"]
    keys = np.array([int(case["key"]) for case in cases])
    assert key_hashes(keys).tolist() == [int(case["z"], 16) for case in cases]
    owners = [shard_of(keys, count) for count in VECTORS["shards"]["shard_counts"]]
    assert np.transpose(owners).tolist() == [case["shards"] for case in cases]
    for case in VECTORS["text_keys"]["cases"]:
        assert hash_keys(case["text"]) == int(case["key"])


@pytest.mark.routes("direct")
def test_each_shard_takes_its_own_keys_and_gives_its_sums(new_table, shards):
    ref = {"name": vectors_table(new_table, deterministic=False).name}
    of_three = VECTORS["shards"]["shard_counts"].index(len(shards))
    for case in VECTORS["shards"]["cases"]:
        reasons = [
            look_up(each, table=ref, keys=[int(case["key"])]).error.reason for each in shards
        ]
        assert reasons.pop(case["shards"][of_three]) == ""
        assert reasons == ["INVALID_ARGUMENT"] * 2
    for case in POOLING["cases"]:
        for shard, share in zip(shards, case["shares"], strict=True):
            bags = {"offsets": share["offsets"], "weights": share.get("weights")}
            reply = look_up(shard, table=ref, keys=map(int, share["keys"]), bags=bags)
            assert reply.results[0].rows == np.ravel(share["sums"]).tolist()


@pytest.mark.routes("direct", "gateway", "embedded")
@pytest.mark.parametrize("mode", ["fast", "deterministic"])
def test_pooled_rows(new_table, mode):
    table = vectors_table(new_table, mode == "deterministic")
    for case in POOLING["cases"]:
        keys, kind = list(map(int, case["keys"])), "mean" if case["mean"] else "sum"
        pooled = table.pool(keys, case["offsets"], kind, case.get("weights"), True)
        assert pooled.tolist() == case[mode]
        assert case["fast"] != case["deterministic"]


@pytest.mark.routes("direct")
def test_a_shard_refuses_any_version_but_its_own(new_table, shards):
    table = new_table()
    _, id_, version = table.alter(deterministic=True).ref

    def reason(version):
        return look_up(shards[0], table={"id": id_, "version": version}).error.reason

    assert [reason(version + by) for by in (-1, 0, 1)] == ["STALE_TABLE", "", "UNAVAILABLE"]
    table.drop()
    assert reason(version) == "NOT_FOUND"


@pytest.mark.routes("direct")
def test_options_that_exclude_each_other(server, new_table):
    floats, integers = (
        {"name": new_table(1, optimizer=SGD(1)).name},
        {"name": new_table(1, "int32").name},
    )
    bags, twin = {"offsets": [0, 1]}, {"packed_keys": {"length": 8}}
    reads = [
        {"bags": bags, "with_found": True},
        {"bags": bags, "omit_rows": True},
        {"bags": bags, "missing": "MISSING_ERROR"},
        {"bags": bags, "table": integers},
        {"mean": True},
        {"mean": True, "bags": bags | {"weights": [1]}},
        twin,
    ]
    updates = [
        {"operation": "OPERATION_SET", "alpha": 2},
        {"columns": [0]},
        {"bags": bags},
        {"lr": 0.1},
        {"operation": "OPERATION_GRADIENTS", "table": integers},
        {"operation": "OPERATION_GRADIENTS", "lr": -1},
        {"operation": "OPERATION_DELETE"},
        {"operation": "OPERATION_MEAN", "table": integers},
        {"operation": "OPERATION_TRANSFORM", "table": integers},
        twin,
    ]
    read = {"table": floats, "keys": [1]}
    update = read | {"operation": "OPERATION_ADD", "values": [1]}
    with RawClient(server.address) as raw:
        raw.rows.Lookup(pb.LookupRequest(reads=[read | {"bags": bags}], max_staleness_s=1e-9))
        raw.rows.Push(pb.PushRequest(updates=[update]))
        lookups = [pb.LookupRequest(payload=bytes(8), reads=[read | each]) for each in reads]
        lookups += [pb.LookupRequest(reads=[read], max_staleness_s=s) for s in (-1, np.nan)]
        for request in lookups:
            assert failure(raw.rows.Lookup, request)[0] == "INVALID_ARGUMENT", request
        for each in updates:
            request = pb.PushRequest(payload=bytes(8), updates=[update | each])
            assert failure(raw.rows.Push, request)[0] == "INVALID_ARGUMENT", each
