"""A peer that breaks a rule gets the error that RFC 9113 names for it, and a flood is ended."""

import socket
from contextlib import suppress

import pytest

from embedserve.wire.http2.connection import Connection
from loadtests.fuzz.frames import MOST_MESSAGE_BYTES, Echo, NoPoller
from tests.support.frames import (
    CONTINUATION,
    CREDIT,
    DATA,
    END_HEADERS,
    END_STREAM,
    GOAWAY,
    HEADERS,
    OPENING,
    PADDED,
    PING,
    PREFACE,
    PRIORITY,
    PROMISE,
    RESET,
    SETTINGS,
    frame,
    request,
    setting,
    verdicts,
    word,
)

PROTOCOL, FLOW_CONTROL, STREAM_CLOSED, FRAME_SIZE, REFUSED, COMPRESSION, CALM = 1, 3, 5, 6, 7, 9, 11
OPEN = request()
# One field of 4,000 bytes, put in the dynamic table and then named a hundred times by one byte.
BOMB = b"\x40\x01x\x7f\xa1\x1e" + b"y" * 4_000 + b"\xbe" * 100

ENDS_THE_CONNECTION = {
    "data on stream 0": (frame(DATA, 0, b"x"), PROTOCOL),
    "data before headers": (frame(DATA, 1, b"x"), PROTOCOL),
    "more padding than data": (OPEN + frame(DATA, 1, b"\x05abc", PADDED), PROTOCOL),
    "more padding than headers": (frame(HEADERS, 1, b"\x05abc", PADDED | END_HEADERS), PROTOCOL),
    "headers on stream 0": (request(0), PROTOCOL),
    "an even stream": (request(2), PROTOCOL),
    "a lower stream": (request(5) + request(3), PROTOCOL),
    "a frame within headers": (request(flags=0) + frame(PING, 0, bytes(8)), PROTOCOL),
    "another stream's continuation": (request(flags=0) + frame(CONTINUATION, 3), PROTOCOL),
    "a continuation of nothing": (OPEN + frame(CONTINUATION, 1, flags=END_HEADERS), PROTOCOL),
    "headers that do not decode": (frame(HEADERS, 1, b"\xff\xff\x7f", END_HEADERS), COMPRESSION),
    "a push promise": (OPEN + frame(PROMISE, 1, word(2), END_HEADERS), PROTOCOL),
    "a reset of an idle stream": (frame(RESET, 1, word(8)), PROTOCOL),
    "a short reset": (OPEN + frame(RESET, 1, b"\0"), FRAME_SIZE),
    "a short priority": (frame(PRIORITY, 1, b"\0"), FRAME_SIZE),
    "a short ping": (frame(PING, 0, b"\0"), FRAME_SIZE),
    "a ping on a stream": (frame(PING, 1, bytes(8)), PROTOCOL),
    "a goaway on a stream": (frame(GOAWAY, 1, bytes(8)), PROTOCOL),
    "ragged settings": (frame(SETTINGS, 0, bytes(5)), FRAME_SIZE),
    "settings in an acknowledgement": (frame(SETTINGS, 0, bytes(6), 1), FRAME_SIZE),
    "push set to 2": (setting(2, 2), PROTOCOL),
    "too large a window": (setting(4, 2**31), FLOW_CONTROL),
    "too small a frame size": (setting(5, 2**14 - 1), PROTOCOL),
    "too large a frame size": (setting(5, 2**24), PROTOCOL),
    "no credit": (frame(CREDIT, 0, word(0)), PROTOCOL),
    "too much credit": (frame(CREDIT, 0, word(2**31 - 1)), FLOW_CONTROL),
    "credit for an idle stream": (frame(CREDIT, 1, word(1)), PROTOCOL),
    "oversized headers": (request(1, ("x", "y" * 20_000)), CALM),
    "headers that inflate": (frame(HEADERS, 1, BOMB, END_HEADERS), CALM),
    "a flood of pings": (frame(PING, 0, bytes(8)) * 5_000, CALM),
    "a flood of settings": (setting(4, 1) * 5_000, CALM),
    "a flood of resets": (
        b"".join(request(n) + frame(RESET, n, word(8)) for n in range(1, 999, 2)),
        CALM,
    ),
    "a flood of empty continuations": (request(flags=0) + frame(CONTINUATION, 1) * 5_000, CALM),
    "a flood of full continuations": (
        request(flags=0) + frame(CONTINUATION, 1, bytes(999)) * 99,
        CALM,
    ),
    "a flood of empty data": (OPEN + frame(DATA, 1) * 5_000, CALM),
    "a flood of credit": (frame(CREDIT, 0, word(1)) * 5_000, CALM),
    "a flood of priorities": (frame(PRIORITY, 1, bytes(5)) * 5_000, CALM),
    "a flood of unknown frames": (frame(99) * 5_000, CALM),
}
ENDS_THE_STREAM = {
    "no path": (request(**{":path": None}), ("RESET", PROTOCOL)),
    "two paths": (request(1, (":path", "/")), ("RESET", PROTOCOL)),
    "a capital": (request(1, ("Name", "x")), ("RESET", PROTOCOL)),
    "a space in a name": (request(1, ("a name", "x")), ("RESET", PROTOCOL)),
    "a space before a value": (request(1, ("name", " x")), ("RESET", PROTOCOL)),
    "a timeout without a unit": (request(1, ("grpc-timeout", "5")), ("gRPC", 13)),
    "a field of HTTP/1": (request(1, ("connection", "close")), ("RESET", PROTOCOL)),
    "another te": (request(te="gzip"), ("RESET", PROTOCOL)),
    "headers twice": (OPEN + OPEN, ("RESET", PROTOCOL)),
    "no credit": (OPEN + frame(CREDIT, 1, word(0)), ("RESET", PROTOCOL)),
    "too much credit": (OPEN + frame(CREDIT, 1, word(2**31 - 1)), ("RESET", FLOW_CONTROL)),
    "data past the window": (OPEN + frame(DATA, 1, bytes(2**23 + 1)), ("RESET", FLOW_CONTROL)),
    "data after the end": (
        setting(4, 0) + OPEN + frame(DATA, 1, bytes(5), END_STREAM) + frame(DATA, 1, b"x"),
        ("RESET", STREAM_CLOSED),
    ),
    "a ninth stream": (b"".join(map(request, range(1, 19, 2))), ("RESET", REFUSED)),
    "a GET": (request(**{":method": "GET"}), ("HTTP", 405)),
    "JSON": (request(**{"content-type": "application/json"}), ("HTTP", 415)),
    "gzip": (request(**{"grpc-encoding": "gzip"}), ("gRPC", 12)),
    "a compressed message": (OPEN + frame(DATA, 1, b"\1" + word(0)), ("gRPC", 13)),
    "half a message": (OPEN + frame(DATA, 1, b"\0" + word(9) + b"half", END_STREAM), ("gRPC", 13)),
    "half a prefix": (OPEN + frame(DATA, 1, b"\0\0", END_STREAM), ("gRPC", 13)),
    "too large a message": (
        OPEN + frame(DATA, 1, b"\0" + word(MOST_MESSAGE_BYTES + 1)),
        ("gRPC", 8),
    ),
}


class Server:
    def __init__(self):
        ours, self.peer = socket.socketpair()
        self.peer.setblocking(False)
        self.connection = Connection(ours, NoPoller(), Echo, MOST_MESSAGE_BYTES)
        self.said = b""

    def hears(self, data, piece_bytes=50_000, *, reading=True):
        for start in range(0, len(data), piece_bytes):
            self.peer.sendall(data[start : start + piece_bytes])
            self.connection.on_readable()
            with suppress(BlockingIOError):
                self.said += self.peer.recv(2**20) if reading else b""
        return self


@pytest.mark.parametrize("piece_bytes", [7, 50_000])
@pytest.mark.parametrize("name", ENDS_THE_CONNECTION)
def test_a_connection_error(name, piece_bytes):
    sent, code = ENDS_THE_CONNECTION[name]
    server = Server().hears(OPENING + sent, piece_bytes)
    assert verdicts(server.said)[-1] == ("GOAWAY", code)
    assert not server.connection.streams
    assert server.peer.recv(1) == b""
    server.connection.tick(), server.connection.tick()
    assert server.connection.is_closed


@pytest.mark.parametrize("name", ENDS_THE_STREAM)
def test_a_stream_error_leaves_the_connection_working(name):
    sent, verdict = ENDS_THE_STREAM[name]
    server = Server().hears(OPENING + sent + frame(PING, 0, b"still on"))
    assert verdicts(server.said)[0] == verdict
    assert server.said.endswith(frame(PING, 0, b"still on", 1))


@pytest.mark.parametrize("sent", [b"GET / HTTP/1.1\r\n\r\n", PREFACE + frame(PING, 0, bytes(8))])
def test_a_wrong_opening(sent):
    assert verdicts(Server().hears(sent).said) == [("GOAWAY", PROTOCOL)]


def test_a_peer_that_never_opens_is_let_go():
    server = Server()
    for byte in PREFACE[:10]:
        assert not server.connection.is_closed
        server.hears(bytes([byte])).connection.tick()
    assert server.connection.is_closed


def test_pings_that_are_paid_for_still_end_if_their_answers_are_never_read():
    server, paid_ping = (
        Server().hears(OPENING + OPEN),
        frame(DATA, 1, b"\0") + frame(PING, 0, bytes(8)),
    )
    server.hears(paid_ping * 50_000, reading=False)
    assert not server.connection.streams
    assert len(server.connection.output.buffers) < 5_000


def test_a_server_that_goes_away_finishes_its_streams_and_takes_no_more():
    server = Server().hears(OPENING + OPEN)
    server.connection.go_away()
    server.hears(request(3) + frame(DATA, 1, b"\0" + word(2) + b"hi", END_STREAM))
    assert verdicts(server.said) == [("GOAWAY", 0), ("RESET", REFUSED), ("gRPC", 0)]
    assert word(2) + b"hi" in server.said and server.peer.recv(1) == b""


def test_trailers_that_cross_their_streams_reset_are_no_error():
    trailers = frame(HEADERS, 1, flags=END_HEADERS | END_STREAM)
    server = Server().hears(OPENING + OPEN + frame(CREDIT, 1, word(0)) + trailers + request(3))
    assert verdicts(server.said) == [("RESET", PROTOCOL)]
    assert list(server.connection.streams) == [3]


def test_no_stream_begins_once_a_write_has_found_the_peer_gone():
    class FlushingEcho(Echo):
        def on_message(self, message, is_alone=False):
            self.stream.send_now([message])

    ours, peer = socket.socketpair()
    connection = Connection(ours, NoPoller(), FlushingEcho, MOST_MESSAGE_BYTES)
    peer.sendall(OPENING + OPEN + frame(DATA, 1, bytes(5)) + request(3) + request(5))
    peer.shutdown(socket.SHUT_RD)
    connection.on_readable()
    assert connection.is_closed and not connection.streams


@pytest.mark.parametrize(
    ("sent", "said", "reason"),
    [
        (frame(PROMISE, 1, word(2), END_HEADERS), [("GOAWAY", PROTOCOL)], ""),
        (frame(PING, 0, bytes(8)) * 1_100, [("GOAWAY", CALM)], "too many frames"),
        (frame(GOAWAY, 0, word(1) + word(CALM) + b"too_many_pings"), [], "too_many_pings"),
    ],
    ids=["a push promise", "a flood of pings", "the server's own error"],
)
def test_a_client_tells_a_broken_server_why_it_leaves_and_its_caller_too(sent, said, reason):
    ours, peer = socket.socketpair()
    connection, reasons = Connection(ours, NoPoller()), []
    handler = Echo(None)
    handler.on_reset = lambda why: connection.streams.clear() or reasons.append(why) or ours.close()
    connection.open_stream([(":status", "200")], handler)
    peer.sendall(frame(SETTINGS) + sent)
    connection.on_readable()
    assert reason in reasons[0]
    with peer:
        assert verdicts(peer.recv(2**20).removeprefix(PREFACE)) == said
