import asyncio

import grpc

from embedserve.core.limits import MIB, STREAM_BACKLOG_BYTES
from embedserve.server.rpc.budget import Budget
from embedserve.server.rpc.stream import Later, Stream


class Peer:
    """The client's end of a stream. It reads replies only while `reading` is set."""

    def __init__(self, requests):
        self.requests, self.replies = asyncio.Queue(), []
        self.reading = asyncio.Event()
        for request in requests:
            self.requests.put_nowait(request)

    async def read(self):
        return await self.requests.get()

    async def write(self, reply):
        await self.reading.wait()
        self.replies.append(reply)


async def settle():
    for _ in range(500):
        await asyncio.sleep(0)


def test_a_client_that_does_not_read_is_not_read_from():
    async def main():
        memory = Budget("memory", MIB)
        peer = Peer([bytes(MIB)] * 100 + [grpc.aio.EOF])

        async def begin(*_):
            return [bytes(MIB)]

        serving = asyncio.create_task(Stream(peer, begin, memory).serve())
        await settle()
        assert 101 - peer.requests.qsize() <= STREAM_BACKLOG_BYTES // MIB + 2
        assert memory.used >= STREAM_BACKLOG_BYTES
        peer.reading.set()
        await serving
        assert memory.used == 0
        assert len(peer.replies) == 100

    asyncio.run(main())


def test_draining_answers_what_was_taken_but_does_not_wait_for_a_group():
    async def main():
        memory = Budget("memory", MIB)
        peer, slow = Peer([b"slow", b"held"]), asyncio.Future()
        peer.reading.set()

        async def begin(request, _):
            return Later(slow, 0) if request == b"slow" else Later(asyncio.Future(), None)

        stream = Stream(peer, begin, memory)
        serving = asyncio.create_task(stream.serve())
        await settle()
        stream.drain()
        await settle()
        assert not serving.done()
        slow.set_result([b"answer"])
        await serving
        assert peer.replies == [b"answer"]

    asyncio.run(main())
