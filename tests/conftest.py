"""For all tests that do them no harm: a real server, and the same in this process.

Each has three shards and a data directory. A test's `client` is in this process, unless the test
also asks for the `server`: then it runs on both routes to that. `mark.routes` chooses otherwise.
"""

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

import embedserve  # noqa: E402
from tests.support.patience import LIMITS, PATIENT_S, unharmed_server  # noqa: E402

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
    with unharmed_server(tmp_path_factory.mktemp("data")) as server:
        yield server


@pytest.fixture(scope="session")
def embedded(tmp_path_factory):
    with embedserve.open(tmp_path_factory.mktemp("embedded"), shards=3, timeout_s=60) as client:
        yield client


def pytest_generate_tests(metafunc):
    if "route" in metafunc.fixturenames:
        routes = ["direct", "gateway"] if "server" in metafunc.fixturenames else ["embedded"]
        marked = metafunc.definition.get_closest_marker("routes")
        metafunc.parametrize("route", marked.args if marked else routes)


@pytest.fixture
def patient(monkeypatch):
    for limit in LIMITS:
        monkeypatch.setattr(f"embedserve.{limit}", PATIENT_S)


@pytest.fixture
def client(request, route, patient):
    if route == "embedded":
        yield request.getfixturevalue("embedded")
        return
    address = request.getfixturevalue("server").address
    with embedserve.Client(address, direct=route == "direct", timeout_s=60) as client:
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
