import pytest

from embedserve import Client
from tests.support.raw import RawClient


@pytest.fixture
def client(server, patient):
    """These tests choose their routes themselves."""
    with Client(server.address) as client:
        yield client


@pytest.fixture
def raw(server):
    with RawClient(server.address) as raw:
        yield raw
