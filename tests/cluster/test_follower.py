"""A follower of a real server. tests/deploy/test_recipes.py runs one by `serve --follow`."""

import json
import time
import urllib.request

import numpy as np
import pytest

import embedserve
from embedserve import (
    SGD,
    Client,
    DeadlineExceeded,
    FailedPrecondition,
    Normal,
    NotFound,
    Unavailable,
)
from embedserve.cli.app import run
from tests.support.in_process import InProcessServer
from tests.support.patience import unharmed_server

pytestmark = pytest.mark.usefixtures("patient")

KEYS = np.arange(200)


def eventually(check):
    deadline = time.monotonic() + 60
    while True:
        try:
            if check():
                return
        except (NotFound, Unavailable):
            pass
        assert time.monotonic() < deadline
        time.sleep(0.02)


def holds(folder, rows):
    """None if a file went away meanwhile."""
    try:
        files = [path for path in folder.rglob("*") if path.is_file()]
        return any(rows.tobytes() in path.read_bytes() for path in files)
    except FileNotFoundError:
        return None


def is_equal(primary, follower):
    def described(client):
        names = [table.name for table in client.list_tables() if table.name.startswith("followed.")]
        tables = list(map(client.table, names))
        return [(t.name, t.definition.ref, t.definition.projections, t.digest()) for t in tables]

    return described(primary) == described(follower)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The shared one would idle through all other tests of faults, which start their own."""
    with unharmed_server(tmp_path_factory.mktemp("primary")) as server:
        yield server


@pytest.fixture(scope="module")
def primary(server):
    with Client(server.address, timeout_s=60) as client:
        client.create_table("unfollowed", 1)
        table = client.create_table(
            "followed.early", 4, "float16", optimizer=SGD(lr=0.1), rounding="nearest"
        )
        table.set(KEYS, np.full((200, 4), 60_000))
        table.add([7], np.full((1, 4), 60_000))  # which overflows
        table.set_projection("sum", np.full((4, 1), 0.125))
        yield client


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("follower")


@pytest.fixture(scope="module")
def following(server, primary, folder):
    settings = {"follow": server.address, "follow_tables": ["followed.*", "loadtest-*"]}
    with InProcessServer(data_dir=folder, shards=2, **settings) as following:
        yield following


@pytest.fixture
def follower(following):
    with Client(following.address, timeout_s=60) as client:
        yield client


def test_it_is_ready_once_it_has_the_followed_tables(server, primary, following, follower):
    assert is_equal(primary, follower)
    assert [table.name for table in follower.list_tables()] == ["followed.early"]
    rows = follower.table("followed.early").get([6, 7], projection="sum")
    assert rows.tolist() == [[30_000], [np.inf]]
    status = follower.status()
    assert (status.role, status.primary) == ("follower", server.address)
    assert status.lag_s >= 0
    assert (primary.status().role, primary.status().lag_s) == ("primary", None)
    with urllib.request.urlopen(f"http://{following.metrics_address}/metrics") as page:
        assert b"\nembedserve_follower_lag_seconds " in page.read()


@pytest.mark.parametrize(
    "flags", ["--shape two-tower --max-rows 99", "--keys 99 --batch 9 --workload projection"]
)
def test_a_load_test_reads_from_it_and_pushes_to_its_primary(
    primary, following, follower, capsys, flags
):
    def rows_read():
        return sum(shard.rows_read for shard in follower.status().shards)

    before, timing = rows_read(), "--duration 0.3 --warmup 0"
    assert run(f"loadtest {flags} {timing} --json --address {following.address}".split()) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["verified"], report["shards"]) == (True, 3)
    reads = [each for name, each in report["operations"].items() if name != "push"]
    assert rows_read() - before == sum(each["rows"] for each in reads)
    assert list(report["curve"][0]["lags_s"]) == [following.address]
    eventually(lambda: not any("loadtest" in table.name for table in follower.list_tables()))


@pytest.mark.parametrize("direct", [True, False])
def test_it_refuses_changes_and_reads_that_it_is_too_stale_for(server, following, direct):
    with Client(following.address, direct=direct, timeout_s=60) as client:
        table = client.table("followed.early")
        for change in (
            lambda: table.add([1], np.ones((1, 4))),
            lambda: client.create_table("new", 1),
            lambda: client.snapshot("one"),
            table.drop,
        ):
            with pytest.raises(FailedPrecondition, match=f"primary, {server.address}"):
                change()

    def is_refused():
        with pytest.raises((Unavailable, DeadlineExceeded)) as caught:  # if no answer came in time
            strict.get_many({"followed.early": [1]}, timeout_s=0.5)
        return isinstance(caught.value, Unavailable) and "behind" in str(caught.value)

    with Client(following.address, direct=direct, max_staleness_s=1e-6) as strict:
        eventually(is_refused)
    with Client(following.address, direct=direct, max_staleness_s=30) as client:
        assert client.table("followed.early").get([1])[0, 0] == 60_000


def test_it_follows_rows_evictions_and_the_catalog(primary, follower):
    table = primary.create_table("followed.bounded", 2, initializer=Normal(std=1), max_rows=90)
    for change in (
        lambda: table.add(KEYS, np.ones((200, 2))),
        lambda: table.set_projection("first", np.eye(2, 1)),
        lambda: table.delete(KEYS[::2]),
        lambda: table.rename("followed.renamed"),
    ):
        change()
        eventually(lambda: is_equal(primary, follower))
    assert np.array_equal(follower.table(table.name).get([-5]), table.get([-5]))
    table.drop()
    eventually(lambda: is_equal(primary, follower))


def test_it_shows_a_publish_and_a_rollback_whole(primary, follower):
    live, marks = ("followed.users", "followed.items"), {}

    def shows(version):
        rows, versions = follower.get_many(dict.fromkeys(live, KEYS), return_version=True)
        (shown,) = set(versions.values())
        assert set(np.concatenate(list(rows.values())).ravel()) == {marks[shown]}
        return shown == version

    for mark, prefix in enumerate(("followed.next-", "unfollowed.next-", "followed.next-"), 1):
        for name in live:
            primary.create_table(prefix + name, 2).set(KEYS, np.full((200, 2), mark))
        eventually(lambda: is_equal(primary, follower))
        version = primary.publish("followed", {name: prefix + name for name in live})
        marks[version] = mark
        eventually(lambda: shows(version))  # noqa: B023
    version = primary.rollback("followed")
    eventually(lambda: shows(version))


def test_it_erases_what_is_purged(primary, follower, folder):
    table, secret = primary.create_table("followed.people", 4), np.float32([[3.14159, 2.71828] * 2])
    table.set([1], secret)
    eventually(lambda: holds(folder, secret))
    primary.purge(table, [1])
    eventually(lambda: holds(folder, secret) is False)


def test_its_directory_serves_as_a_primarys(primary, following, follower, folder, caplog):
    eventually(lambda: is_equal(primary, follower))
    following.stop()
    with embedserve.open(folder) as promoted:
        assert is_equal(primary, promoted)
        promoted.table("followed.early").apply_gradients([500], np.ones((1, 4)))
        assert promoted.create_table("new", 1).definition.id not in {
            table.id for table in primary.list_tables() if table.name.startswith("followed.")
        }
    assert "optimizer state and retry state start anew" in caplog.text
