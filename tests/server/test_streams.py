"""How a stream pushes back, whichever port it is on."""

import asyncio
import gc
import weakref

import numpy as np

from embedserve import Overloaded
from embedserve.core.limits import MIB, STREAM_BACKLOG_BYTES, Limits
from embedserve.server.rpc.access import Access
from embedserve.server.rpc.context import ServerContext
from embedserve.server.rpc.method import Deferred, Method
from embedserve.server.rpc.stream import RowStream, stream_error
from embedserve.wire.messages.bulky import field_header


class Peer:
    """The client's end of a stream. It sends until it is paused, and reads only when told to."""

    partial_bytes = 0

    def __init__(self, requests, handle):
        self.requests, self.unsent, self.replies = list(requests), [], []
        self.paused, self.ending = False, []
        self.context = ServerContext("0", Access(), Limits())
        self.context.admit("LookupStream", {})
        method = Method("LookupStream", lambda data: (data, None), lambda data, *_: handle(data))
        self.stream = RowStream(method, self.context, self, None)

    async def settle(self, *, reading):
        for _ in range(500):
            if self.requests and not self.paused:
                self.stream.receive(self.requests.pop(0))
            if reading:
                self.replies += self.unsent
                self.unsent = []
            self.stream.advance()
            await asyncio.sleep(0)

    @property
    def unsent_bytes(self):
        return sum(map(len, self.unsent))

    def send(self, reply):
        self.unsent.append(b"".join(reply))

    def flush(self):
        pass

    def set_paused(self, paused):
        self.paused = paused

    def finish(self, error):
        self.ending.append(error)


def test_a_client_that_does_not_read_is_not_read_from():
    async def main():
        peer = Peer([field_header(1, MIB) + bytes(MIB)] * 100, lambda _: [[bytes(MIB)]])
        await peer.settle(reading=False)
        assert 100 - len(peer.requests) <= STREAM_BACKLOG_BYTES // MIB + 2
        assert peer.context.memory.used >= STREAM_BACKLOG_BYTES
        await peer.settle(reading=True)
        assert (len(peer.replies), peer.context.memory.used) == (100, 0)

    asyncio.run(main())


def test_countless_empty_requests_end_their_stream():
    async def main():
        peer = Peer([], lambda _: [[bytes(STREAM_BACKLOG_BYTES)]])
        peer.abort = peer.ending.append
        for _ in range(300_000):
            peer.stream.receive(b"")
        peer.stream.advance()
        assert [type(error) for error in peer.ending] == [Overloaded]
        assert (len(peer.stream.inbox), peer.context.memory.used) == (0, 0)

    asyncio.run(main())


def test_stopping_answers_what_was_taken_but_does_not_wait_for_a_group():
    async def main():
        slow, stopping = asyncio.Future(), stream_error("the server is stopping")
        answers = {b"slow": Deferred(slow, 0), b"held": Deferred(asyncio.Future(), None)}
        peer = Peer(answers, answers.get)
        await peer.settle(reading=True)
        peer.stream.end_requests(stopping)
        await peer.settle(reading=True)
        assert not peer.ending
        slow.set_result([[b"answer"]])
        await peer.settle(reading=True)
        assert (peer.replies, peer.ending) == ([b"answer"], [stopping])
        peer.stream.close()
        await peer.settle(reading=True)
        context = peer.context
        assert (context.memory.used, context.calls.used, context.metrics.unanswered) == (0, 0, 0)

    asyncio.run(main())


def test_a_refused_request_is_freed_without_a_collection():
    async def refuse(request):
        raise Overloaded("no")

    async def main():
        request = np.zeros(8, np.uint8)
        peer = Peer([request.data], lambda data: Deferred(refuse(data), 0))
        freed = weakref.ref(request)
        del request
        await peer.settle(reading=True)
        assert (len(peer.replies), freed()) == (1, None)

    gc.disable()
    try:
        asyncio.run(main())
    finally:
        gc.enable()
