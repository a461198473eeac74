"""examples/node, which knows only protos/. It runs before test_limits fills the writer table."""

import json
import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

from embedserve.wire.addresses import Address
from tests.deploy.tools import run
from tests.support.node import EXAMPLE, environment_for, node_ranker

KEYS = [7, -1, 2**53 + 1]


@contextmanager
def losing_one_reply(server, when):
    """The address of a relay that hangs up, once, on the first reply after `when` comes true."""
    lost = threading.Event()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(Address.parse(server.address)) as far, suppress(OSError):
                other = {self.request: far, far: self.request}
                while data := (source := select.select(other, [], [])[0][0]).recv(1 << 16):
                    if source is far and not lost.is_set() and when():
                        lost.set()
                        return
                    other[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{relay.server_address[1]}"
        finally:
            relay.shutdown()


def test_a_push_whose_answer_is_lost_is_retried_and_applied_once(server, tls, tokens, new_table):
    table = new_table(2)
    with losing_one_reply(server, when=lambda: table.count() == len(KEYS)) as address:
        environment = environment_for(address, tokens["write"], tls)
        done = run("node", EXAMPLE / "main.js", table.name, env=environment)
    assert "retrying after: 14 UNAVAILABLE" in done.stderr
    assert json.loads(done.stdout) == table.get(KEYS).tolist() == [[1.5, 2.5], [3, 4], [5, 6]]


def test_the_ranker_reads_from_guarded_stream_ports(server, tls, tokens, new_table):
    table = new_table(2)
    table.set(KEYS, [[1, 2], [3, 4], [5, 6]])
    request = {table.name: {"keys": list(map(str, KEYS)), "offsets": [0, 3]}}
    with node_ranker(server.address, tokens["read"], tls) as ask:
        assert ask(request) == {table.name: {"rows": [[9, 12]], "version": 0}}
