"""Our HTTP/2 against the h2 library, which raises if a window or a frame size is overstepped."""

import socket
from contextlib import suppress

import h2.config
import h2.connection
import h2.events
import pytest
from h2.settings import SettingCodes

from embedserve.wire.http2 import headers
from embedserve.wire.http2.connection import Connection
from embedserve.wire.http2.frames import WORD
from embedserve.wire.http2.headers import Status
from embedserve.wire.http2.settings import MAX_STREAMS
from loadtests.fuzz.frames import REQUEST, Echo, NoPoller

MIB = 2**20


def prefixed(message):
    return b"\0" + WORD.pack(len(message)) + message


def patterned(size):
    return (bytes(range(251)) * (size // 251 + 1))[:size]


class Library:
    """The other end of one of our connections."""

    def __init__(self, accept=None, settings=None):
        ours, self._socket = socket.socketpair()
        self._socket.setblocking(False)
        self.ours = Connection(ours, NoPoller(), accept)
        config = h2.config.H2Configuration(accept is not None, header_encoding="utf-8")
        self.h2 = h2.connection.H2Connection(config)
        self.h2.initiate_connection()
        self.h2.update_settings(settings or {})
        self.events, self.unsent, self.gives_credit, self._outbox = [], {}, True, b""

    def send(self, stream_id, data):
        self.unsent[stream_id] = memoryview(bytes(self.unsent.get(stream_id, b"")) + data)
        self.settle()

    def settle(self):
        while self._write() | self._read():
            pass

    def data(self, stream_id):
        received = self.of_kind(h2.events.DataReceived)
        return b"".join(event.data for event in received if event.stream_id == stream_id)

    def of_kind(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def _write(self):
        for stream_id, data in self.unsent.items():
            if data and not self._outbox:
                room = min(
                    self.h2.local_flow_control_window(stream_id),
                    self.h2.max_outbound_frame_size,
                    100_000,
                )
                if room > 0:
                    self.h2.send_data(stream_id, bytes(data[:room]))
                    self.unsent[stream_id] = data[room:]
        self._outbox += self.h2.data_to_send()
        had_some = bool(self._outbox)
        with suppress(BlockingIOError):
            self._outbox = self._outbox[self._socket.send(self._outbox) :]
        for _ in range(4):
            self.ours.on_readable()
        self.ours.on_writable()
        return had_some

    def _read(self):
        try:
            received = self._socket.recv(MIB)
        except BlockingIOError:
            return False
        for event in self.h2.receive_data(received):
            self.events.append(event)
            if isinstance(event, h2.events.DataReceived) and self.gives_credit:
                self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
        return bool(received)


class Recorder(Echo):
    def __init__(self, stream=None, _request=None):
        super().__init__(stream)
        self.messages, self.headers = [], []

    def on_headers(self, headers, *, is_last):
        self.headers.append(headers)

    def on_message(self, message, is_alone=False):
        assert not message.readonly
        self.messages.append(bytes(message))

    def on_end(self):
        pass


@pytest.mark.parametrize("window", [1_000, 65_535, 2**24])
@pytest.mark.parametrize("frame_bytes", [2**14, 2**20])
def test_a_server_keeps_to_its_peers_windows_and_frame_size(window, frame_bytes):
    settings = {SettingCodes.INITIAL_WINDOW_SIZE: window, SettingCodes.MAX_FRAME_SIZE: frame_bytes}
    peer = Library(Echo, settings)
    peer.settle()
    sent = b"".join(prefixed(patterned(size)) for size in (0, 1, 16_379, 16_380, 300_000, 7))
    peer.h2.send_headers(1, REQUEST)
    peer.send(1, sent)
    peer.h2.end_stream(1)
    peer.settle()
    assert peer.data(1) == sent
    (trailers,) = peer.of_kind(h2.events.TrailersReceived)
    assert trailers.headers == [("grpc-status", "0")]
    assert not peer.ours.streams


def test_a_client_keeps_to_them_too_and_reads_the_trailers():
    peer, recorder = Library(settings={SettingCodes.INITIAL_WINDOW_SIZE: 5_000}), Recorder()
    peer.settle()
    stream, message = peer.ours.open_stream(REQUEST, recorder), patterned(200_000)
    stream.send([message[:10], memoryview(message)[10:]])
    stream.finish([])
    peer.settle()
    assert peer.of_kind(h2.events.RequestReceived)[0].headers == REQUEST
    assert peer.data(1) == prefixed(message) and peer.of_kind(h2.events.StreamEnded)
    status = Status(5, "no table 'ü%\n'", b"\0\xff")
    peer.h2.send_headers(1, headers.RESPONSE)
    peer.send(1, prefixed(message))
    peer.h2.send_headers(1, status.trailers(), end_stream=True)
    peer.settle()
    assert (recorder.messages, Status.of(recorder.headers[-1])) == ([message], status)


def test_a_window_that_settings_shrink_below_zero_is_waited_out():
    peer = Library(Echo)
    peer.gives_credit = False
    peer.h2.send_headers(1, REQUEST)
    peer.send(1, prefixed(bytes(20_000)))
    peer.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 10_000})
    peer.send(1, prefixed(b"more"))
    peer.h2.increment_flow_control_window(10_005 + 3, 1)
    peer.settle()
    assert len(peer.data(1)) == 20_005 + 3


def test_a_paused_stream_stops_its_peer_and_no_other_stream():
    recorders = []
    peer = Library(lambda stream, _: recorders.append(Recorder(stream)) or recorders[-1])
    for stream_id in (1, 3):
        peer.h2.send_headers(stream_id, REQUEST)
    peer.settle()
    recorders[0].stream.set_paused(True)
    for stream_id in (1, 3):
        peer.send(stream_id, prefixed(bytes(MIB - 5)) * 20)
    assert [len(recorder.messages) for recorder in recorders] == [8, 20]
    recorders[0].stream.set_paused(False)
    peer.settle()
    assert len(recorders[0].messages) == 20


def test_streams_follow_one_another_on_a_connection_and_run_side_by_side():
    peer, ids = Library(Echo), range(1, 600, 2)
    for first in range(0, len(ids), MAX_STREAMS):
        for stream_id in ids[first : first + MAX_STREAMS]:
            peer.h2.send_headers(stream_id, REQUEST)
        for stream_id in ids[first : first + MAX_STREAMS]:
            peer.h2.send_data(stream_id, prefixed(str(stream_id).encode()), True, pad_length=3)
        peer.settle()
    assert [peer.data(each) for each in ids] == [prefixed(str(each).encode()) for each in ids]


def test_silence_brings_a_ping_and_then_the_end():
    peer = Library(Echo)
    peer.settle()
    for _ in range(100):
        peer.ours.tick()
        peer.settle()
    assert len(peer.of_kind(h2.events.PingReceived)) == 20
    for _ in range(20):
        assert not peer.ours.is_closed
        peer.ours.tick()
    assert peer.ours.is_closed


def test_a_client_gives_up_only_a_stream_that_a_goaway_leaves_out():
    for last_stream_id, resets in [(1, 0), (0, 1)]:
        peer, recorder = Library(), Recorder()
        peer.ours.open_stream(REQUEST, recorder)
        peer.settle()
        peer.h2.close_connection(last_stream_id=last_stream_id)
        peer.settle()
        assert recorder.resets == resets


@pytest.mark.parametrize(("http", "code"), [("502", 14), ("404", 12), ("401", 16), ("500", 2)])
def test_a_proxys_own_answer_has_the_status_that_grpc_gives_it(http, code):
    assert Status.of({":status": http}).code == code
