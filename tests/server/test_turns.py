import asyncio
import threading

from embedserve.server.shard.turns import Turns


def test_light_work_neither_runs_beside_heavy_work_nor_jumps_the_queue():
    async def main():
        turns, release, order = Turns(), threading.Event(), []

        def take(name, heavy=False):
            work = lambda: (name == "first" and release.wait(), order.append(name))  # noqa: E731
            return asyncio.create_task(turns.take(work, heavy=heavy))

        first, *others = take("first", True), take("second"), take("gone"), take("third", True)
        await asyncio.sleep(0)
        first.cancel(), others.pop(1).cancel()  # the first goes on running all the same
        others.append(take("fourth"))
        await asyncio.sleep(0.01)
        release.set()
        await asyncio.gather(*others)
        assert order == ["first", "second", "third", "fourth"]

    asyncio.run(main())
