"""The metrics port of a real server, with callers that are not Prometheus at its best."""

import gzip
import http.client
import socket
import struct
from contextlib import ExitStack, closing

import psutil
import pytest

from embedserve.server.gateway.http_port import MOST_CONNECTIONS
from embedserve.wire.addresses import Address

RESET_ON_CLOSE = (socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def connect(server):
    return socket.create_connection(Address.parse(server.metrics_address), timeout=60)


def fetch(server, path, method="GET", **headers):
    with closing(http.client.HTTPConnection(server.metrics_address, timeout=60)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read()


def test_resets_leave_no_trace_in_the_log(server):
    before = server.log
    for sent in 5 * [b"", b"GET /met", b"GET /metrics HTTP/1.1\r\n\r\n"]:
        with connect(server) as caller:
            caller.sendall(sent)
            caller.setsockopt(*RESET_ON_CLOSE)
    assert fetch(server, "/metrics")[0] == 200
    assert server.log == before


def test_idle_connections_take_no_threads_and_give_way(server):
    serve = psutil.Process(server.process.pid)
    threads = serve.num_threads()
    with ExitStack() as stack:
        idle = [stack.enter_context(connect(server)) for _ in range(MOST_CONNECTIONS + 36)]
        assert fetch(server, "/live") == (200, b"200 OK\n")
        assert serve.num_threads() < threads + 10
        assert [each.recv(1) for each in idle[:36]] == 36 * [b""]


@pytest.mark.parametrize("sent", [b"nonsense\r\n\r\n", b"GET //[ HTTP/1.1\r\n\r\n"])
def test_what_is_not_http_is_refused(server, sent):
    with connect(server) as caller:
        caller.sendall(sent)
        assert caller.recv(100).startswith(b"HTTP/1.0 400")


def test_a_scraper_may_ask_for_gzip_or_openmetrics_and_a_probe_may_use_head(server):
    _, packed = fetch(server, "/metrics", **{"Accept-Encoding": "gzip"})
    assert b"embedserve_shard_up" in gzip.decompress(packed)
    _, text = fetch(server, "/metrics", Accept="application/openmetrics-text; version=1.0.0")
    assert text.endswith(b"# EOF\n")
    assert fetch(server, "/ready?verbose", "HEAD") == (200, b"")
