"""The released client against today's server, and the reverse."""

import asyncio
from functools import partial

import pytest

from embedserve import SGD, Client, FailedPrecondition, Normal
from tests.compatibility.calls import make_every_call

styles = pytest.mark.parametrize("style", ["blocking", "asyncio"])
routes = pytest.mark.routes("direct", "gateway")


@styles
@routes
def test_the_released_client_on_todays_server(run_released, todays_server, style, route):
    run_released("-m", "tests.compatibility.calls", todays_server.address, style, route)


@styles
@routes
def test_todays_client_on_the_released_server(released_server, style, route):
    asyncio.run(make_every_call(released_server.address, style, route))


def test_a_call_that_the_released_server_lacks_is_refused_with_its_version(released_server):
    with Client(released_server.address) as client:
        version = client.status().version
        with pytest.raises(FailedPrecondition, match=f"version {version}, has no purge"):
            client.purge("users", [1])


def test_a_setting_that_the_released_server_would_ignore_is_refused(released_server):
    with Client(released_server.address) as client:
        table = client.create_table("newer", 1, "float16", optimizer=SGD(1), rounding="nearest")
        create = partial(client.create_table, "refused", 1, "float16", optimizer=SGD(1))
        for call, capability in [
            (lambda: table.apply_gradients([1], [[1]], lr=0), "lr"),
            (lambda: table.writer().apply_gradients([1], [[1]], lr=0), "lr"),
            (lambda: client.push_many({"newer": ([1], [[1]])}, "gradients", lr=0), "lr"),
            (lambda: create(padding_key=0), "padding_key"),
            (lambda: create(rounding="stochastic"), "rounding"),
            (lambda: table.alter(rounding="stochastic"), "rounding"),
            (lambda: table.alter(optimizer=SGD(2)), "alter_optimizer"),
            (lambda: client.snapshot("refused", ["newer"]), "snapshot_tables"),
        ]:
            with pytest.raises(FailedPrecondition, match=f"has no {capability};"):
                call()
        assert table.count() == 0
        table.drop()


PADDED = """
import sys
from embedserve import Client
with Client(sys.argv[1], direct=sys.argv[2] == "direct") as client:
    table = client.table("padded")
    table.set([0, 5], [[9], [4]])
    table.apply_gradients([0, 5], [[1], [1]])
    print(*table.get([0, 5]).ravel(), table.pool([[0, 0, 0, 5]], mode=sys.argv[3]).item())
"""


@pytest.mark.parametrize(("way", "mode"), [("direct", "sum"), ("gateway", "mean")])
def test_the_released_client_on_a_table_with_a_padding_key(run_released, todays_server, way, mode):
    """Going direct to several shards, it takes means itself, and counts the padding."""
    with Client(todays_server.address) as client:
        table = client.create_table(
            "padded", 1, padding_key=0, optimizer=SGD(1), initializer=Normal()
        )
        printed = run_released("-c", PADDED, todays_server.address, way, mode)
        table.drop()
    assert printed.split() == ["0.0", "3.0", "3.0"]
