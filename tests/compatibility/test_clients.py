"""The released client against today's server, and the reverse."""

import asyncio

import pytest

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
