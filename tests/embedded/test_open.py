"""`embedserve.open()`. Most of tests/client runs on it too."""

import gc
import subprocess
import sys
import threading

import numpy as np
import pytest

import embedserve
from embedserve import Adam, Client, Normal
from embedserve.cluster.local import LocalServer
from loadtests.durability.victim import wait_until
from tests.support.checks import refused

KEYS = np.arange(200)


def train(client):
    """Every kind of push, on each type. Gives all that can be read afterwards."""
    chance, seen = np.random.default_rng(0), []
    for dtype in ("float32", "float16", "bfloat16"):
        settings = {"initializer": Normal(), "optimizer": Adam(), "deterministic": True}
        table = client.create_table(f"trained-{dtype}", 4, dtype, **settings)
        table.set_projection("p", chance.normal(size=(4, 3)))
        keys, rows = chance.integers(150, size=60), chance.normal(size=(60, 4)).astype(np.float32)
        with table.writer(group="job", rank=0, world_size=1) as writer:
            writer.add(keys, rows, alpha=-0.5)
            writer.apply_gradients(keys, rows[:3], [0, 10, 10], weights=rows[:, 0])
        table.set(keys[:9], rows[:9].astype(np.float16))
        for reduction in ("max", "min", "mul", "mean"):
            table.reduce(keys + 20, rows, reduction)
        table.add_elements(keys, keys % 4, rows[:, 0])
        table.set_elements(keys[:5], keys[:5] % 4, rows[:5, 1])
        table.transform_in_place(keys, rows[:4])
        table.set_state(keys[:2], np.ones((2, 9)))
        table.delete(keys[::7])
        client.push_many({table.name: (keys, rows)}, "gradients")
        seen += [*table.get(KEYS, return_found=True), table.get(KEYS, projection="p")]
        seen += [table.pool(KEYS, [0, 50, 50], "mean"), table.contains(KEYS)]
        seen += [np.sort(np.concatenate([page[0] for page in table.scan()]))]
        seen += [np.array([table.digest(state=True)]), np.array(table.count())]
    return [array.tobytes() for array in seen]


@pytest.mark.routes("direct", "gateway")
def test_it_gives_the_same_bytes_as_a_server(client):
    with embedserve.open() as local:
        expected = train(local)
        names = [table.name for table in local.list_tables()]
    try:
        assert train(client) == expected
    finally:
        for name in names:
            client.drop_table(name, missing_ok=True)


def test_a_server_opens_its_folder_and_the_reverse(tmp_path):
    ones = np.ones((len(KEYS), 2))
    with embedserve.open(tmp_path) as client:
        client.create_table("items", 2).add(KEYS, ones)
        client.snapshot("first")
    with (
        LocalServer("--data-dir", tmp_path, "--shards", "2") as server,
        Client(server.address) as client,
    ):
        client.table("items").add(KEYS, ones)
        with refused("FAILED_PRECONDITION", "another server is using"):
            embedserve.open(tmp_path)
    with embedserve.open(tmp_path, fsync="always") as client:
        table = client.table("items")
        table.add(KEYS, ones)
        assert (table.get(KEYS) == 3).all() and len(client.status().shards) == 2
        client.restore("first")
        assert (table.get(KEYS) == 1).all()


def test_it_needs_no_ray_port_or_process_and_loses_nothing_if_it_is_never_closed(tmp_path):
    script = """if True:
        import sys, psutil, embedserve
        assert not {"torch", "numba"} & sys.modules.keys()
        writer = embedserve.open(sys.argv[1]).create_table("items", 1).writer(window=64)
        for _ in range(64):
            writer.add([7], [[1]])
        process = psutil.Process()
        assert "ray" not in sys.modules
        assert not process.children() and not process.net_connections("inet")
    """
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    with embedserve.open(tmp_path) as client:
        assert client.table("items").get(7) == 64


def test_a_client_that_is_freed_lets_go_of_its_folder_and_threads(tmp_path):
    before = set(threading.enumerate())
    gc.disable()
    try:
        embedserve.open(tmp_path).create_table("items", 1).add([7], [[1]])
        wait_until(lambda: set(threading.enumerate()) <= before, "its threads have ended")
    finally:
        gc.enable()
    with embedserve.open(tmp_path) as client:
        assert client.table("items").get(7) == 1


def test_results_and_inputs_are_the_callers_own():
    with embedserve.open(deterministic=True) as client:
        table, values = client.create_table("items", 1), np.ones((1, 1), np.float32)
        first, second = (table.writer(group="job", rank=rank, world_size=2) for rank in (0, 1))
        first.add([7], values)  # and it waits for the second
        values[:] = 100
        second.close(), first.close()
        table.get([7])[:] = 200
        assert table.get([7]) == 1
        with refused("FAILED_PRECONDITION", "no snapshots"):
            client.snapshot("first")
    with refused("FAILED_PRECONDITION", "closed"):
        table.get([7])


@pytest.mark.parametrize(
    "settings",
    [
        {"data_dir": ""},
        {"data_dir": 3},
        {"shards": 0},
        {"device": "gpu"},
        {"fsync": 1},
        {"timeout_s": 0},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(settings):
    with refused("INVALID_ARGUMENT", next(iter(settings))):
        embedserve.open(**settings)
