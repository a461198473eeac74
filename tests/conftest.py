"""One real server, with three shards and a data directory, for all tests that do it no harm."""

import gc
import itertools
import os

import pytest
from hypothesis import HealthCheck, settings

# Before NumPy and torch load, here and in every child: their idle threads would spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Each full collection walks all of torch and Numba.
gc.set_threshold(100_000)

from embedserve import Client  # noqa: E402
from embedserve.cluster.local import LocalServer  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

_table_numbers = itertools.count()


def pytest_unconfigure():
    gc.freeze()  # or the exit would collect several times more


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with LocalServer("--shards", "3", "--data-dir", tmp_path_factory.mktemp("data")) as server:
        yield server
        assert server.stop() == 0
        assert "Traceback" not in server.log


@pytest.fixture(params=["direct", "gateway"])
def client(request, server):
    """A client on each of its two routes."""
    with Client(server.address, direct=request.param == "direct", timeout_s=60) as client:
        yield client


@pytest.fixture
def new_table(client):
    """Makes tables under names of their own, and drops them afterwards."""
    names = []

    def create(dim=4, dtype="float32", **options):
        names.append(f"table-{next(_table_numbers)}")
        return client.create_table(names[-1], dim, dtype, **options)

    yield create
    for name in names:
        client.drop_table(name, missing_ok=True)
