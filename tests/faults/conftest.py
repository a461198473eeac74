"""One server with a data directory, which these tests kill and restart in turn."""

import pytest

from loadtests.durability.victim import Victim


@pytest.fixture(scope="session")
def shared_victim(tmp_path_factory):
    data_dir = tmp_path_factory.getbasetemp() / "victim"
    with Victim("--shards", "2", "--fsync", "always", "--data-dir", data_dir) as victim:
        yield victim


@pytest.fixture
def victim(request, shared_victim):
    """It has the `FLAGS` of the test's module, or those that the test is parametrized with."""
    wanted = getattr(request, "param", None) or request.module.FLAGS
    if shared_victim.server.process.poll() is not None or any(
        shared_victim.flag(name) != value for name, value in wanted.items()
    ):
        shared_victim.server.stop()
        shared_victim.start(*(word for flag in wanted.items() for word in flag))
    shared_victim.shards()
    yield shared_victim
    assert "Traceback" not in shared_victim.server.log


@pytest.fixture
def name(request):
    """For a table of the test's own."""
    return request.node.name
