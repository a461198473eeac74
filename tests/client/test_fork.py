"""Each scene runs in an interpreter of its own: whether gRPC has started is the whole question."""

import os
import subprocess
import sys
import textwrap

import pytest

from embedserve import SGD

pytestmark = pytest.mark.routes("direct")

PRELUDE = """
import os, signal, sys, time
from embedserve import Client, FailedPrecondition

address, name = sys.argv[1:]

def fork(work):
    sys.stdout.flush()
    if pid := os.fork():
        status = os.waitpid(pid, 0)[1]
        assert status == 0, f"the child ended with status {status}"
    else:
        signal.alarm(60)
        work()
        sys.exit()

def attempt(*calls):
    for call in calls:
        try:
            call()
            print("worked")
        except FailedPrecondition as error:
            print("refused" if "spawn method" in str(error) else error)
"""


@pytest.fixture
def table(new_table):
    return new_table(1)


@pytest.fixture
def play(server, table):
    def run(scene):
        script = PRELUDE + textwrap.dedent(scene)
        command = [sys.executable, "-c", script, server.address, table.name]
        # This process's own clients have set it.
        environment = {k: v for k, v in os.environ.items() if k != "GRPC_ENABLE_FORK_SUPPORT"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    return run


def test_a_client_that_has_not_called_yet_works_in_every_child(play, table):
    """Had they shared a writer's identity, the later pushes would have passed for retries."""
    play("""
        client = Client(address)
        def push():
            client.table(name).add([1], [[1]])
        fork(push)
        fork(push)
        push()
    """)
    assert table.get(1) == 3


def test_a_connected_client_says_why_not_and_stays_the_parents(play, table):
    said = play("""
        with Client(address) as client:
            table = client.table(name)
            table.add([1], [[1]])
            with table.writer(group="job", rank=0, world_size=1) as writer:
                writer.add([1], [[1]])
                def child():
                    attempt(lambda: table.get(1), lambda: table.add([1], [[100]]), table.writer)
                    attempt(lambda: writer.add([1], [[100]]), writer.flush, Client(address).status)
                    attempt(writer.close, client.close)
                fork(child)
                writer.add([1], [[1]])
            table.add([1], [[1]])
    """)
    assert said == ["refused"] * 6 + ["worked"] * 2
    assert table.get(1) == 4


def test_a_child_that_makes_no_call_is_unharmed_by_a_push_on_its_way(play):
    """With gRPC's own fork handlers, about one such child in four aborts."""
    play("""
        for _ in range(15):
            with Client(address) as client, client.table(name).writer() as writer:
                writer.add([1], [[1]])
                fork(lambda: (time.sleep(0.02), os._exit(0)))
    """)


def test_locks_held_at_the_fork_do_not_hang_the_childs_exit(play):
    play("""
        with Client(address) as client, client.table(name).writer() as writer:
            locks = [client._inner._session._lock, client._inner._session.runtime.lock]
            for lock in locks:
                lock.acquire()
            fork(lambda: None)
            for lock in locks:
                lock.release()
    """)


def test_closing_first_is_not_enough(play):
    assert play("""
        with Client(address) as client:
            client.status()
        fork(lambda: attempt(Client(address).status))
    """) == ["refused"]


def test_a_child_does_not_free_a_call_whose_lock_was_held_at_the_fork(play):
    play("""
        import gc, grpc, threading
        Client(address).status()
        gc.disable()
        call = grpc.insecure_channel(address).unary_unary("/no/Method").future(b"")
        call.cycle = call
        holder = threading.Thread(target=call._state.condition.acquire)
        call.exception(), holder.start(), holder.join()
        del call
        fork(gc.collect)
        os._exit(0)
    """)


def test_forked_loader_workers_are_harmless_and_told_why_they_cannot_read(play, new_table):
    counter = new_table(1, optimizer=SGD(1))
    assert play(f"""
        import torch
        from functools import partial
        from embedserve.torch import Embedding
        one, module = torch.tensor([1]), Embedding(Client(address).table("{counter.name}"))
        loader = partial(
            torch.utils.data.DataLoader,
            batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=60,
        )
        with module.job:
            for given in loader([one] * 4):
                module(given).sum().backward()
            module.prefetch(one)
            attempt(lambda: list(loader([one], collate_fn=module)))
    """) == ["refused"]
    assert counter.get(1) == -4
