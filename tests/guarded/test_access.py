import asyncio
import urllib.request
from dataclasses import replace
from queue import SimpleQueue

import grpc
import numpy as np
import pytest

from embedserve import AsyncClient
from embedserve.cli.app import run
from embedserve.wire.addresses import SERVICES
from tests.support.authority import Authority
from tests.support.checks import refused
from tests.support.raw import failure

KEYS, ONES = np.arange(10), np.ones((10, 1))
ROLES = ["read", "write", "admin"]
WRITES = {"Push", "PushStream", "CreateTable", "AlterTable", "SetProjection", "DropProjection"}
OF_SHARDS = {"RowService", "RetrievalService", "ShardFeedService"}
READS = ("Lookup", "Contains", "Scan", "Count", "Digest", "Describe", "List", "Get", "TopK")
READS += ("Changes", "ShardChanges", "AwaitChanges")


def status_of(raw, method, authorization):
    path = f"/{method.containing_service.full_name}/{method.name}"
    metadata = [("authorization", authorization)] if authorization else []
    try:
        list(raw.channel.stream_stream(path)(iter([b""]), metadata=metadata, timeout=30))
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


@pytest.mark.parametrize("port", ["gateway", "shard 0", "shard 1"])
def test_every_rpc_needs_its_role_on_every_port(raw, tokens, admin, port):
    names = SERVICES.keys() - {"ShardFeedService"} if port == "gateway" else OF_SHARDS
    methods = [method for name in sorted(names) for method in SERVICES[name].methods]
    with raw if port == "gateway" else raw.shard(int(port[-1]), **admin) as target:
        for method in (method for method in methods if method.name != "Copy"):  # a follower's
            for bad in (
                None,
                "Bearer",
                f"Bearer {tokens['admin'][:-1]}",
                f"Basic {tokens['admin']}",
            ):
                assert status_of(target, method, bad) == "UNAUTHENTICATED", method.name
            needed = 0 if method.name.startswith(READS) else 1 if method.name in WRITES else 2
            for strength, role in enumerate(ROLES):
                status = status_of(target, method, f"Bearer {tokens[role]}")
                assert status not in ("UNAUTHENTICATED", "UNIMPLEMENTED", "INTERNAL")
                assert (status == "PERMISSION_DENIED") == (strength < needed), (method.name, role)


@pytest.mark.parametrize("direct", [True, False])
def test_clients_get_what_their_role_allows_on_both_routes(connect, new_table, direct):
    name = new_table(1).name
    with connect("write", direct=direct) as trainer, connect("read", direct=direct) as ranker:
        trainer.table(name).add(KEYS, ONES)
        with refused("PERMISSION_DENIED", "needs the role write; this token has read"):
            ranker.table(name).add(KEYS, ONES)
        with refused("PERMISSION_DENIED", "needs the role admin"):
            trainer.drop_table(name)
        assert (ranker.table(name).get(KEYS) == 1).all()
        assert sum(len(keys) for keys, _ in ranker.table(name).scan()) == 10
        assert trainer.is_direct == ranker.is_direct == direct
    with connect(None) as stranger, refused("UNAUTHENTICATED", "needs a token"):
        stranger.list_tables()


def test_the_async_client_and_the_command_line(server, tls, tokens, new_table, monkeypatch, capsys):
    name = new_table(1).name

    async def push():
        async with AsyncClient(server.address, token=tokens["write"], tls=tls) as client:
            await (await client.table(name)).add([1], [[2.5]])

    asyncio.run(push())
    monkeypatch.setenv("EMBEDSERVE_TOKEN", tokens["read"])
    files = [f"--ca={tls.ca}", f"--cert={tls.cert}", f"--cert-key={tls.key}"]
    assert (
        run(["get", name, "1", f"--address={server.address}", "--server-name=localhost", *files])
        == 0
    )
    assert "2.5" in capsys.readouterr().out


def test_a_handshake_needs_trust_both_ways(connect, raw, admin, tls, tmp_path):
    other = Authority(tmp_path, "other")
    cert, key = other.issue("intruder", for_client=True)
    for wrong in [
        None,
        replace(tls, cert=None, key=None),
        replace(tls, cert=cert, key=key),
        replace(tls, ca=other.cert),
        replace(tls, server_name="elsewhere"),
    ]:
        with connect(tls=wrong, wait_for_server=False) as client, refused("UNAVAILABLE", "reach"):
            client.list_tables()
        if not wrong or wrong.cert != tls.cert:
            with raw.shard(1, **admin) as shard, type(raw)(shard.address, wrong) as stranger:
                method = SERVICES["RowService"].methods_by_name["Lookup"]
                assert status_of(stranger, method, admin["metadata"][0][1]) == "UNAVAILABLE"


def test_probes_need_no_credentials(server):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for path in ("live", "ready"):
        assert opener.open(f"http://{server.metrics_address}/{path}").read() == b"200 OK\n"


def test_a_unary_call_is_refused_before_its_request_is_read(raw):
    never = SimpleQueue()
    push = raw.channel.stream_unary("/embedserve.v1.RowService/Push")
    assert failure(push, iter(never.get, None), timeout=60)[0] == "UNAUTHENTICATED"
    never.put(None)
