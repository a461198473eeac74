"""A server in a network of its own, as in a container that publishes only the gateway's port."""

import ctypes
import ipaddress
import re
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np

from embedserve import Client
from embedserve.cluster.local import SERVE, LocalServer
from embedserve.wire.addresses import Address
from tests.support.system import LOOPBACK_UP, assert_nothing_is_left_of, isolated, require_strace

CALLS = "trace=connect,sendto,sendmsg,sendmmsg"
KEYS = np.arange(64)


def traced(trace, *command):
    """With -D the command keeps its process id, and so gets the signals."""
    return ["strace", "-Df", "--seccomp-bpf", "-s0", "-e", CALLS, "-o", trace, *command]


def hosts_in(trace):
    found = re.findall(r'inet_addr\("(.+?)"|inet_pton\(AF_INET6, "(.+?)"', trace.read_text())
    return {ipaddress.ip_address((v4 or v6).removeprefix("::ffff:")) for v4, v6 in found}


def outside(hosts):
    return {str(host) for host in hosts if not host.is_loopback}


def publish(server):
    """Relay a port of this network to the gateway's in the server's. Returns its address."""
    listener = socket.create_server(("127.0.0.1", 0))

    def copy(source, target):
        with suppress(OSError):
            while data := source.recv(65_536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def relay():
        with Path(f"/proc/{server.process.pid}/ns/net").open() as network:
            assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0  # for this thread only
        while True:
            ends = listener.accept()[0], socket.create_connection(Address.parse(server.address))
            for way in (ends, ends[::-1]):
                threading.Thread(target=copy, args=way, daemon=True).start()

    threading.Thread(target=relay, daemon=True).start()
    return str(Address(*listener.getsockname()))


@isolated
def test_it_calls_only_loopback_and_clients_outside_stay_on_the_gateway(tmp_path):
    require_strace()
    trace = tmp_path / "trace"
    # The trace does show an attempt, though this network has no way out.
    attempt = "import socket; socket.socket().connect_ex(('192.0.2.1', 9))"
    subprocess.run(traced(trace, sys.executable, "-c", attempt), capture_output=True, check=True)
    assert outside(hosts_in(trace)) == {"192.0.2.1"}

    command = ["setsid", "unshare", "--net", *LOOPBACK_UP, *traced(trace, *SERVE)]
    with LocalServer("--shards", "1", "--data-dir", tmp_path / "data", command=command) as server:
        with Client(publish(server), timeout_s=120) as client:
            table = client.create_table("items", 1)
            with table.writer() as writer:
                writer.add(KEYS, np.ones((64, 1)))
            assert (table.get(KEYS) == 1).all()
            assert not client.is_direct
        server.process.terminate()
        assert (server.process.stdout.read(), server.process.wait()) == ("", 0)
    assert_nothing_is_left_of(server.process)
    assert hosts_in(trace)
    assert outside(hosts_in(trace)) == set()
