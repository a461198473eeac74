"""Others' gRPC against a shard's stream port, our client through nginx, and bad peers."""

import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack
from queue import SimpleQueue

import grpc
import numpy as np
import pytest

from embedserve import Client
from embedserve.core.hashing import shard_of
from embedserve.v1.cluster_pb2 import GetShardMapRequest
from embedserve.v1.rows_pb2 import LookupRequest, PushRequest
from embedserve.wire.addresses import Address
from loadtests.durability.victim import wait_until
from tests.deploy.tools import ROOT, TOOLS, find, run
from tests.support import frames
from tests.support.checks import Scrape
from tests.support.raw import failure
from tests.support.system import require

_ALL = np.arange(70_000)
KEYS = _ALL[shard_of(_ALL, 3) == 0][:20_000]  # with 64 columns, more than one reply holds
ROWS = np.random.default_rng(0).normal(size=(len(KEYS), 64)).astype(np.float32)
KEY = int(KEYS[0])


@pytest.fixture
def port(raw):
    with raw.shard(0, "stream_port") as port:
        yield port


def packed_lookup(table, keys, request_id=1):
    read = {"table": {"name": table.name}, "packed_keys": {"length": keys.nbytes}}
    return LookupRequest(id=request_id, payload=keys.tobytes(), reads=[read])


def test_the_server_announces_it(client, raw):
    assert client.capabilities() >= {"stream_port", "fencing"}
    assert all(shard.stream_port for shard in raw.cluster.GetShardMap(GetShardMapRequest()).shards)


def test_grpcio_pushes_and_reads_large_messages_on_two_streams_of_one_channel(port, new_table):
    table, pushes = new_table(64), SimpleQueue()
    update = {"table": {"name": table.name}, "operation": "OPERATION_ADD"}
    update["packed_keys"] = {"length": KEYS.nbytes}
    update["packed_values"] = {"offset": KEYS.nbytes, "length": ROWS.nbytes}
    acknowledgements = port.rows.PushStream(iter(pushes.get, None))
    for number in range(4):
        pushes.put(
            PushRequest(id=number, payload=KEYS.tobytes() + ROWS.tobytes(), updates=[update])
        )
    pushes.put(PushRequest(id=4, updates=[update]))
    reasons = [next(acknowledgements).error.reason for _ in range(5)]
    replies = list(port.rows.LookupStream(iter([packed_lookup(table, KEYS)])))
    pushes.put(None)
    assert reasons == [""] * 4 + ["INVALID_ARGUMENT"] and not list(acknowledgements)
    assert [reply.more for reply in replies] == [True, False]
    rows = b"".join(r.payload[r.results[0].packed_rows.offset :] for r in replies)
    assert rows == (ROWS + ROWS + ROWS + ROWS).tobytes()


def test_grpcio_is_told_of_what_the_port_lacks_and_of_another_shard(port):
    assert failure(port.rows.Lookup, LookupRequest())[0] == "UNIMPLEMENTED"
    for options, status in [
        ({"compression": grpc.Compression.Gzip}, "UNIMPLEMENTED"),
        ({"metadata": [("embedserve-shard", "an earlier run")]}, "UNAVAILABLE"),
    ]:
        assert (
            failure(list, port.rows.LookupStream(iter([LookupRequest()]), **options))[0] == status
        )


def test_grpc_js_does_the_same(port, new_table):
    modules, table = TOOLS / "node" / "node_modules", new_table(2)
    require(modules.exists(), "the packages of examples/node, which .ci/run installs")
    script = """
        const grpc = require("@grpc/grpc-js"), { once } = require("node:events");
        const [address, name, key] = process.argv.slice(1), table = { name };
        const protos = require("@grpc/proto-loader").loadSync(
            "embedserve/v1/rows.proto", { includeDirs: ["protos"] });
        const rows = new (grpc.loadPackageDefinition(protos).embedserve.v1.RowService)(
            address, grpc.credentials.createInsecure());
        (async () => {
            const pushes = rows.PushStream(), lookups = rows.LookupStream();
            const keys = Array(50000).fill(key), values = keys.flatMap(() => [1, 2]);
            pushes.write({ updates: [{ table, operation: "OPERATION_ADD", keys, values }] });
            await once(pushes, "data");
            lookups.end({ reads: [{ table, keys }] });
            const [[{ results }], [{ code }]] = await Promise.all(
                [once(lookups, "data"), once(lookups, "status")]);
            console.log(JSON.stringify([code, results[0].rows.length, results[0].rows.slice(-2)]));
            process.exit();
        })();
    """
    environment = {"PATH": os.environ["PATH"], "NODE_PATH": modules}
    done = run("node", "-e", script, port.address, table.name, str(KEY), env=environment, cwd=ROOT)
    assert json.loads(done.stdout) == [0, 100_000, [50_000, 100_000]]


def test_grpcurl_does_the_same(port, new_table):
    batch = {"table": {"name": new_table(2).name}, "keys": [KEY]}

    def call(method, *requests):
        protos = ("-import-path", ROOT / "protos", "-proto", "embedserve/v1/rows.proto")
        target = (port.address, f"embedserve.v1.RowService/{method}")
        data = "".join(map(json.dumps, requests))
        return run("grpcurl", "-plaintext", *protos, "-d", data, *target).stdout

    call(
        "PushStream", *[{"updates": [batch | {"operation": "OPERATION_ADD", "values": [1, 2]}]}] * 3
    )
    assert json.loads(call("LookupStream", {"reads": [batch]}))["results"][0]["rows"] == [3, 6]


@pytest.fixture
def nginx(tmp_path):
    """Gives the address of a proxy for another."""

    def start(upstream):
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = Address(*free.getsockname())
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (tmp_path / "nginx.conf").write_text(f"""
            daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
            http {{
                access_log off; client_max_body_size 0;
                {" ".join(f"{kind}_temp_path {kind};" for kind in kinds)}
                server {{ listen {address} http2; location / {{ grpc_pass {upstream}; }} }}
            }}
        """)
        command = [find("nginx"), "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]
        stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)
        wait_until((tmp_path / "nginx.pid").exists, "nginx listens")
        return str(address)

    with ExitStack() as stack:
        yield start


def test_our_client_works_through_nginx(server, nginx, new_table):
    with Client(nginx(server.address), direct=False, timeout_s=60) as client:
        table = client.table(new_table(64).name)
        with table.writer() as writer:
            for _ in range(4):
                writer.add(KEYS, ROWS)
        assert (table.get(KEYS) == ROWS + ROWS + ROWS + ROWS).all()


def test_nginx_works_as_a_client_of_the_stream_port(port, nginx, new_table):
    table = new_table(64)
    table.set(KEYS, ROWS)
    with type(port)(nginx(port.address)) as proxied:
        (reply,) = proxied.rows.LookupStream(iter([packed_lookup(table, KEYS[:9_000])]))
    assert reply.payload.endswith(ROWS[:9_000].tobytes())


def test_slow_silent_and_broken_peers_hold_up_no_one_and_leave_nothing_behind(
    server, port, new_table
):
    table = new_table(64)
    table.set(KEYS, ROWS)
    message = packed_lookup(table, KEYS[:10_000]).SerializeToString()
    lookup = frames.frame(frames.DATA, 1, b"\0" + frames.word(len(message)) + message)
    opened = frames.OPENING + frames.request()
    behaviours = {
        "silent": b"",
        "half a message": opened
        + frames.frame(frames.DATA, 1, b"\0" + frames.word(2**28) + bytes(999)),
        "never reads": opened + lookup * 30,
        "floods": opened + frames.frame(frames.PING, 0, bytes(8)) * 3_000,
    }

    def held():
        scrape = Scrape(server)
        return [scrape.total(name, shard="0") for name in ("open_streams", "in_flight_bytes")]

    table.get(KEYS[:1])  # which opens the client's own stream
    before = held()
    with ExitStack() as stack:
        peers = {}
        for name, sent in behaviours.items():
            peers[name] = stack.enter_context(socket.create_connection(Address.parse(port.address)))
            peers[name].sendall(sent)
        wait_until(lambda: held()[1] > 16 * 2**20, "the unread replies are counted")
        assert (table.get(KEYS) == ROWS).all()
        assert held()[1] < 24 * 2**20
        assert frames.verdicts(peers["floods"].makefile("rb").read()) == [("GOAWAY", 11)]
    wait_until(lambda: all(np.less_equal(held(), before)), "all that they held is given back")


def test_a_streams_deadline_ends_it(port):
    with socket.create_connection(Address.parse(port.address), timeout=60) as peer:
        peer.sendall(frames.OPENING + frames.request(1, ("grpc-timeout", "50m")))
        received = b""
        while not (said := frames.verdicts(received)):
            received += peer.recv(4_096)
    assert said[0] == ("gRPC", 4)


def test_a_burst_of_unary_calls_shows_as_busy_time(server, raw, new_table):
    """Most of them wait inside grpcio, where no request's duration counts them."""
    request, before = packed_lookup(new_table(64), KEYS[:4_096]), Scrape(server)
    with raw.shard(0) as shard:
        began_s = time.monotonic()
        for call in [shard.rows.Lookup.future(request) for _ in range(200)]:
            call.result()
        after, elapsed_s = Scrape(server), time.monotonic() - began_s

    def rise(name, shard):
        return after.total(name, shard=shard) - before.total(name, shard=shard)

    assert 5 * rise("busy_seconds_total", "1") < rise("busy_seconds_total", "0") < elapsed_s + 1
