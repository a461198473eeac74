"""One server, under `uv run` in a large folder and with few open files. The last test ends it."""

import json
import os
import resource
import signal
import socket
import time
from contextlib import ExitStack, contextmanager, suppress

import grpc
import numpy as np
import psutil
import pytest

from embedserve import Client
from embedserve.cluster.local import SERVE, LocalServer
from embedserve.server.rpc.descriptors import raise_open_file_limit
from embedserve.v1.cluster_pb2 import GetShardMapRequest
from embedserve.v1.tables_pb2 import CreateTableRequest
from embedserve.wire.addresses import Address
from loadtests.durability.victim import PATIENCE_S, running_processes, wait_until
from tests.cluster.processes import child_named, ray_home
from tests.support.checks import Scrape
from tests.support.raw import RawClient, failure
from tests.support.system import assert_nothing_is_left_of, at_sync, frozen

FROZEN_AFTER_S = 15  # longer than a busy machine starves a shard
KEYS = np.arange(64)
# Ray knows `uv run` by the command line of a parent process.
AS_UV = ("setsid", "bash", "-c", 'cd "$0" && exec -a uv sh run "$@"')


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "run").write_text('ulimit -Sn 512; ulimit -Hn 1024; "$@"; exit $?')
    with (folder / "model.bin").open("w") as large:
        large.truncate(600 << 20)
    flags = ("--shards", "1", "--log-format", "json", "--spare", "--frozen-after-s", FROZEN_AFTER_S)
    with LocalServer(*flags, command=(*AS_UV, folder, *SERVE)) as server:
        yield server
        with suppress(ProcessLookupError):
            os.killpg(server.process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address, timeout_s=PATIENCE_S) as client:
        client.create_table("items", 1).add(KEYS, np.ones((64, 1)))
        yield client


def shard_pid(client):
    wait_until(lambda: client.status().shards[0].up, "the shard is up")
    return client.status().shards[0].pid


def listed_shard(server):
    with RawClient(server.address) as raw:
        return raw.cluster.GetShardMap(GetShardMapRequest()).shards[0]


def ports_of(process):
    return [each.laddr.port for each in process.net_connections() if each.status == "LISTEN"]


@contextmanager
def crowding(*ports):
    raise_open_file_limit(max_streams=2_000)
    with ExitStack() as stack:
        for port in ports:
            for _ in range(1_100):
                connection = stack.enter_context(socket.socket())
                connection.setblocking(False)
                connection.connect_ex(("127.0.0.1", port))
        yield


def test_the_limit_of_open_files_is_raised_and_still_warned_of(server, client):
    (serve,) = psutil.Process(server.process.pid).children()
    for pid in (serve.pid, shard_pid(client)):
        assert resource.prlimit(pid, resource.RLIMIT_NOFILE) == (1024, 1024)
    assert "the limit of 1024 open files leaves a port 384 connections" in server.log


def test_rays_ports_refuse_a_caller_without_its_token(server):
    (port,) = ports_of(child_named(server.process, "gcs_server"))
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        call = channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetClusterId")
        with pytest.raises(grpc.RpcError) as refusal:
            call(b"", timeout=PATIENCE_S)
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_a_crowd_on_the_stream_port_leaves_the_shard_its_files(server, client):
    shard = psutil.Process(shard_pid(client))
    with crowding(listed_shard(server).stream_port):
        wait_until(lambda: shard.num_fds() > 384, "the crowd is in")
        with Client(server.address, timeout_s=PATIENCE_S) as late:
            table = late.table("items")
            wait_until(lambda: (table.get(KEYS) == 1).all() and late.is_direct, "it goes direct")
        client.snapshot("crowded")
    assert shard_pid(client) == shard.pid
    assert "cannot accept" not in server.log


def test_crowds_on_grpcs_ports_are_refused_and_leave_files_and_probes_working(server, client):
    (serve,) = psutil.Process(server.process.pid).children()
    shard = psutil.Process(shard_pid(client))
    with crowding(Address.parse(server.address).port, listed_shard(server).port):
        wait_until(lambda: min(serve.num_fds(), shard.num_fds()) > 384, "the crowds are in")
        client.snapshot("crowded again")
        wait_until(lambda: Scrape(server).total("shard_up") == 1, "the shard answers")
        assert max(serve.num_fds(), shard.num_fds()) < 1_000
    assert shard_pid(client) == shard.pid


def test_a_job_that_outlasts_the_time_limit_is_no_freeze(client):
    pid, began_s = shard_pid(client), time.monotonic()
    with at_sync(pid, f"delay_enter={FROZEN_AFTER_S + 2}s:when=1"):
        client.snapshot("slow")
    assert time.monotonic() - began_s > FROZEN_AFTER_S + 2
    assert shard_pid(client) == pid


def test_a_frozen_shard_fails_its_control_calls_and_a_spare_takes_its_place(server, client):
    wait_until(lambda: "a spare process is ready" in server.log, "there is a spare")
    pid, earlier = shard_pid(client), running_processes()
    request = CreateTableRequest(table={"name": "during", "dim": 1})
    with frozen(pid), RawClient(server.address) as raw:
        status, message = failure(raw.tables.CreateTable, request)
        assert status == "UNAVAILABLE"
        assert f"shard 0 was ended, after {FROZEN_AFTER_S} s without a heartbeat" in message
        assert (client.table("items").get(KEYS) == 1).all()
        assert pid not in running_processes()
    assert shard_pid(client) in earlier
    client.create_table("after", 1).add([1], [[1]])


def test_it_exits_for_its_supervisor_when_the_raylet_dies(server):
    home = ray_home(server.process)
    assert all(json.loads(line) for line in server.log.splitlines())
    child_named(server.process, "raylet").kill()
    assert server.process.wait(timeout=PATIENCE_S) == 1
    assert "raylet on this machine has died" in server.log.splitlines()[-1]
    assert "Traceback" not in server.log
    assert_nothing_is_left_of(server.process)
    assert not home.exists()
