"""What a stream port that stops puts on a real socket."""

import asyncio
import socket
from contextlib import suppress
from types import SimpleNamespace

from embedserve.core.limits import MIB, Limits
from embedserve.server.rpc.access import Access
from embedserve.server.rpc.context import ServerContext
from embedserve.server.rpc.method import Method
from embedserve.server.rpc.stream_port import StreamPort
from embedserve.wire.addresses import Address
from tests.support.frames import CREDIT, DATA, OPENING, frame, request, setting, verdicts, word


def test_a_client_that_gives_credit_as_it_reads_gets_its_replies_and_the_last_words():
    def read_all(peer):
        received = bytearray()
        while data := peer.recv(2**16):
            received += data
            with suppress(OSError):
                peer.send(frame(CREDIT, 0, word(len(data))))
        return bytes(received)

    async def scenario():
        answered = []
        answer = lambda *_: answered.append(1) or [[bytes(MIB)]]  # noqa: E731
        method = Method("LookupStream", lambda data: (SimpleNamespace(), data), answer)
        port = StreamPort([method], ServerContext("0", Access(), Limits()))
        with socket.create_connection(("127.0.0.1", port.start(Address("127.0.0.1", 0)))) as peer:
            windows = setting(4, 2**30) + frame(CREDIT, 0, word(2**30))
            peer.sendall(OPENING + windows + request() + frame(DATA, 1, bytes(5)) * 4)
            while len(answered) < 4:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            stopping = asyncio.create_task(port.stop())
            received = await asyncio.to_thread(read_all, peer)
        await stopping
        assert len(received) > 4 * MIB
        assert {("GOAWAY", 0), ("gRPC", 14)} <= set(verdicts(received))

    asyncio.run(scenario())
