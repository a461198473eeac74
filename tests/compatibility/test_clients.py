"""The released client against today's server, and the reverse."""

import asyncio

import pytest

from embedserve import Client, FailedPrecondition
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
