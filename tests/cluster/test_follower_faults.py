"""Followers that are set up wrongly, lose their primary, or follow another follower."""

import json
import shutil
import socket
from contextlib import ExitStack
from functools import partial
from unittest.mock import AsyncMock, create_autospec

import numpy as np
import pytest

import embedserve
from embedserve import Client, FailedPrecondition, Tls, Unauthenticated, Unavailable
from embedserve.cli.app import run
from embedserve.client.failover import selector
from embedserve.client.failover.selector import Selector
from embedserve.core.catalog import Catalog
from embedserve.core.definition import TableDefinition
from embedserve.replication import mirror
from embedserve.server.gateway import follower as following
from loadtests.durability.victim import free_port
from tests.cluster.test_follower import eventually, holds
from tests.support.authority import Authority
from tests.support.in_process import InProcessServer

SECRET = np.float32([[3.14159, 2.71828]])


@pytest.fixture
def start(monkeypatch, patient):
    """Gives a server, with a `client`."""
    monkeypatch.setattr(following, "_LONGEST_SILENCE_AT_START_S", 0.5)
    monkeypatch.setattr(following, "_SAVE_PERIOD_S", 0.1)
    with ExitStack() as stack:

        def start(token=None, tls=None, **settings):
            server = stack.enter_context(InProcessServer(**settings))
            server.client = stack.enter_context(Client(server.address, token=token, tls=tls))
            return server

        yield start


@pytest.fixture
def primary(start):
    server = start(listen=f"127.0.0.1:{free_port()}")
    server.client.create_table("items", 2).set([1], SECRET)
    return server


def has_the_row(server):
    return np.array_equal(server.client.table("items").get([1]), SECRET)


def test_it_follows_with_a_token_and_mutual_tls_and_stops_at_a_wrong_token(start, tmp_path):
    authority, tokens = Authority(tmp_path, "ours"), {"read": "r" * 16, "admin": "a" * 16}
    cert, key = authority.issue("localhost")
    tls = Tls(authority.cert, *authority.issue("follower", for_client=True), "localhost")
    guards = {"tls_cert": cert, "tls_key": key, "tls_client_ca": authority.cert}
    listed = ",".join(map(":".join, tokens.items()))
    primary = start(tokens["admin"], tls, tokens=listed, **guards)
    primary.client.create_table("items", 2).set([1], SECRET)
    settings = {"follow": primary.address, "follow_server_name": "localhost"}
    settings |= {"follow_tls_ca": tls.ca, "follow_tls_cert": tls.cert, "follow_tls_key": tls.key}
    assert has_the_row(start(follow_token=tokens["read"] + "\n", **settings))
    for token, words in (("w" * 16, "the token is not known"), (None, "needs a token")):
        with pytest.raises(Unauthenticated, match=f"cannot follow {primary.address}: .*{words}"):
            start(follow_token=token, **settings)


def test_it_refuses_a_primarys_directory_and_leaves_it_whole(start, primary, tmp_path):
    with embedserve.open(tmp_path, shards=1) as client:
        client.create_table("own", 2).set([1], SECRET)
    with pytest.raises(FailedPrecondition, match="holds a primary's data"):
        start(follow=primary.address, data_dir=tmp_path)
    with embedserve.open(tmp_path) as client:
        assert [table.name for table in client.list_tables()] == ["own"]
        assert np.array_equal(client.table("own").get([1]), SECRET)


def test_it_refuses_to_follow_itself(start):
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(FailedPrecondition, match="own address"):
        start(listen=address, follow=address)


def test_it_keeps_its_copy_while_the_primary_is_away_or_empty(start, primary, caplog):
    follower = start(follow=primary.address)
    primary.stop()
    assert has_the_row(follower)
    primary = start(listen=primary.address)
    eventually(lambda: "never had a table" in caplog.text)
    assert has_the_row(follower)
    primary.client.create_table("anew", 2)
    eventually(lambda: [table.name for table in follower.client.list_tables()] == ["anew"])


def test_a_stored_copy_is_served_though_the_primary_never_answers(start, primary, tmp_path):
    start(follow=primary.address, data_dir=tmp_path).stop()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        follower = start(follow=f"127.0.0.1:{silent.getsockname()[1]}", data_dir=tmp_path)
        assert has_the_row(follower) and follower.client.status().lag_s is None


def test_lag_and_purges_pass_through_a_follower_to_its_own(start, primary, tmp_path):
    first = start(follow=primary.address, shards=2)
    second = start(follow=first.address, data_dir=tmp_path)
    assert has_the_row(second) and holds(tmp_path, SECRET)
    eventually(lambda: second.client.status().shards[0].snapshot_ms)  # which a start calls for
    primary.client.create_table("people", 2).set([1], 2 * SECRET)
    eventually(lambda: holds(tmp_path, 2 * SECRET))
    primary.client.purge("people", [1])
    eventually(lambda: holds(tmp_path, 2 * SECRET) is False)

    primary.stop()
    eventually(lambda: first.client.status().lag_s > 0.5)
    assert second.client.status().lag_s > 0.5


def test_tables_never_share_a_stage_with_a_follower_as_their_primary():
    def mirrored(wanted):
        staged, targets = mirror.stage(Catalog(), wanted)
        return mirror.switch(staged, wanted, targets).tables

    first, second = mirrored([TableDefinition(name, 2, id=id_) for id_, name in enumerate("ab", 1)])
    staged, _ = mirror.stage(Catalog(), [second])  # and then its copying fails
    _, targets = mirror.stage(staged, [first, second])
    assert targets[first.id] != targets[second.id]


def test_a_matrix_is_rebuilt_if_a_new_primary_gave_its_version_to_another(
    start, tmp_path, monkeypatch
):
    monkeypatch.setattr(following, "_LONGEST_SILENCE_AT_START_S", 600)

    def lead(folder, factor):
        primary = start(data_dir=tmp_path / folder)
        primary.client.table("items").set_projection("p", factor * np.eye(2))
        follower = start(follow=primary.address, data_dir=tmp_path / "follower")
        rows = follower.client.table("items").get([1], projection="p")
        follower.stop(), primary.stop()
        return rows.tolist()

    with embedserve.open(tmp_path / "primary", shards=1) as client:
        client.create_table("items", 2).set([1], [[1, 2]])
    shutil.copytree(tmp_path / "primary", tmp_path / "backup")
    assert [lead("primary", 10), lead("backup", 1000)] == [[[10, 20]], [[1000, 2000]]]


def test_a_stop_finishes_a_purge_that_it_has_heard_of(start, primary, tmp_path, monkeypatch):
    monkeypatch.setattr(following, "_SAVE_PERIOD_S", 3600)
    monkeypatch.setattr(following, "_LAST_SAVE_S", 600)
    follower = start(follow=primary.address, data_dir=tmp_path)
    primary.client.purge("items", [1])
    for name in ("later", "last"):  # by the second, it has finished a pass since the purge
        primary.client.create_table(name, 1)
        eventually(partial(follower.client.table, name))
    assert holds(tmp_path, SECRET)
    follower.stop()
    assert holds(tmp_path, SECRET) is False


def test_lists_come_from_the_primary_unless_it_is_away(start, primary, monkeypatch):
    monkeypatch.setattr(selector, "_SEARCH_PERIOD_S", 0)
    primary.client.publish("model", {"live": primary.client.create_table("staged", 1).name})
    follower = start(follow=primary.address, follow_tables=["live"])
    with Client([follower.address, primary.address]) as client:
        eventually(lambda: [table.name for table in client.list_tables()] == ["items", "live"])
        primary.stop()
        assert [table.name for table in client.list_tables()] == ["live"]
        assert [model.name for model in client.list_models()] == ["model"]


def test_lists_do_not_wait_long_for_a_silent_primary_at_every_call(start, primary, monkeypatch):
    monkeypatch.setattr(selector, "_SEARCH_S", 0.3)
    monkeypatch.setattr(selector, "_SEARCH_PERIOD_S", 600)
    search = create_autospec(Selector.find_primary, side_effect=Selector.find_primary)
    monkeypatch.setattr(Selector, "find_primary", search)
    follower = start(follow=primary.address)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        Client([follower.address, f"127.0.0.1:{silent.getsockname()[1]}"]) as client,
    ):
        assert [len(client.list_tables()) for _ in range(3)] == [1, 1, 1]
    assert [call.args[2] for call in search.call_args_list] == [0.3, 0.25, 0.25]


def test_lists_return_to_a_primary_that_a_search_has_missed(start, primary, monkeypatch):
    monkeypatch.setattr(selector, "_SEARCH_PERIOD_S", 600)
    monkeypatch.setattr(selector, "_BRIEF_SEARCH_S", 30)
    primary.client.create_table("other", 1)
    follower = start(follow=primary.address, follow_tables=["items"])
    with Client([follower.address, primary.address]) as client:
        with monkeypatch.context() as patch:
            patch.setattr(Selector, "find_primary", AsyncMock(side_effect=Unavailable("away")))
            assert len(client.list_tables()) == 1
        eventually(lambda: len(client.list_tables()) == 2)


def test_a_load_test_finds_the_primary_above_a_follower_and_shows_each_server_once(
    start, primary, tmp_path, capsys
):
    def servers_shown(*flags):
        timing = ["--duration", "0.1", "--warmup", "0", "--json"]
        assert run(["loadtest", *flags, *timing, "--address", second.address]) == 0
        return [each["name"] for each in json.loads(capsys.readouterr().out)["curve"][0]["server"]]

    second = start(follow=start(follow=primary.address).address)
    own = [f"{second.address} shard 0", f"{second.address} gateway"]
    assert servers_shown("--keys", "99", "--workload", "mixed") == ["shard 0", "gateway", *own]
    shape = tmp_path / "live.toml"
    shape.write_text('read_share = 1\n[[table]]\nname = "items"\nlive = true\nrows = 2\nbatch = 1')
    assert servers_shown("--shape", str(shape)) == own
