"""What a client holds, and what happens when it, or its program, ends without a `close`."""

import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.routes("direct")

PRELUDE = """
import asyncio, gc, os, sys, threading, time
import numpy as np
from embedserve import AsyncClient, Client, Error

address, name = sys.argv[1:]
KEYS, ONES = np.arange(50_000), np.ones((50_000, 4), np.float32)
"""


@pytest.fixture
def table(new_table):
    return new_table(4)


@pytest.fixture
def play(server, table):
    def run(scene):
        command = [
            sys.executable,
            "-c",
            PRELUDE + textwrap.dedent(scene),
            server.address,
            table.name,
        ]
        done = subprocess.run(command, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
        return done.stderr

    return run


def test_a_writer_that_is_never_closed_is_flushed_at_exit(play, table):
    stderr = play("""
        writer = Client(address).table(name).writer(window=24)
        for _ in range(24):
            writer.add(KEYS, ONES)
        del writer
    """)
    assert not stderr
    assert (table.get(range(50_000)) == 24).all()


def test_what_cannot_be_flushed_at_exit_is_counted_in_a_warning(play):
    assert "3 pushes of a writer were not acknowledged" in play("""
        async def main():
            table = await AsyncClient(address).table(name)
            await table.alter(deterministic=True)
            writer = table.writer(group="job", rank=0, world_size=2)
            for _ in range(3):
                await writer.add([1], ONES[:1])
        asyncio.run(main())
    """)


def test_pushes_get_there_while_their_writer_is_busy_elsewhere(play):
    play("""
        with Client(address) as trainer, Client(address) as ranker:
            writer, table = trainer.table(name).writer(window=24), ranker.table(name)
            for _ in range(24):
                writer.add(KEYS, ONES)
            while (table.get(KEYS[::99]) < 24).any():
                pass
    """)


def test_a_client_has_one_thread_and_gives_all_back_when_it_is_freed(play):
    play("""
        def held():
            return threading.active_count(), len(os.listdir("/proc/self/fd"))

        def comes_down_to(*most):
            give_up_at = time.monotonic() + 60
            while any(count > limit for count, limit in zip(held(), most)):
                assert time.monotonic() < give_up_at, (held(), most)
                time.sleep(0.02)

        def used():
            table = Client(address).table(name)
            table.add(KEYS[:50], ONES[:50]), table.get(KEYS[:50])
            return table

        gc.disable()
        first = used()  # and gRPC's own threads, which stay
        comes_down_to(2, 1_000)
        threads, descriptors = held()
        tables = [used() for _ in range(20)]
        comes_down_to(threads + 20, 1_000)
        del tables
        comes_down_to(threads, descriptors + 2)
    """)


def test_closing_ends_the_calls_that_are_under_way(play):
    play("""
        async def main():
            client = AsyncClient(address, timeout_s=3_600)
            table = await client.table(name)
            calls = [table.add(KEYS, ONES) for _ in range(8)] + [table.get([1]) for _ in range(40)]
            calls = asyncio.gather(*calls, return_exceptions=True)
            await asyncio.sleep(0)
            await client.close()
            failures = [each for each in await calls if isinstance(each, BaseException)]
            assert failures and all(isinstance(each, Error) for each in failures), failures
        asyncio.run(main())
    """)


def test_a_writer_is_flushed_by_sys_exit_and_by_the_end_of_a_forked_process(play, table):
    assert not play("""
        import multiprocessing

        def push():
            writer = Client(address).table(name).writer(window=24)
            for _ in range(24):
                writer.add(KEYS, ONES)
            return writer

        child = multiprocessing.get_context("fork").Process(target=push)
        child.start(), child.join()
        with push():
            sys.exit(0)
    """)
    assert (table.get(range(50_000)) == 48).all()


def test_pushes_that_ctrl_c_leaves_unacknowledged_are_counted_in_a_warning(table):
    table.alter(deterministic=True)
    with (
        pytest.warns(RuntimeWarning, match="1 pushes .* left by KeyboardInterrupt"),
        pytest.raises(KeyboardInterrupt),
        table.writer(group="job", rank=0, world_size=2) as writer,
    ):
        writer.add([1], [[1] * 4])
        raise KeyboardInterrupt


def test_a_signal_handler_can_call_the_client_that_it_has_interrupted(play):
    play("""
        import signal

        client = Client(address, timeout_s=100)
        table, runtime = client.table(name), client._inner._session.runtime
        table.alter(deterministic=True)
        first, second = (table.writer(group="job", rank=rank, world_size=2) for rank in range(2))

        def release_the_first(*_):
            if runtime._leader_thread != threading.get_ident() or runtime._holds_lock():
                return signal.setitimer(signal.ITIMER_REAL, 0.05)
            second.add([1], ONES[:1])
            second.flush()
            assert (table.get([1]) == 2).all()

        first.add([1], ONES[:1])
        signal.signal(signal.SIGALRM, release_the_first)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        first.flush()
        with runtime.lock:
            try:
                sys.exit(table.get([1]))
            except Error as error:
                assert "signal handler" in str(error)
    """)
