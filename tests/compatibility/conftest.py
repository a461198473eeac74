"""Two servers in all: the released one, and today's on a copy of the directory that it wrote."""

import shutil
import subprocess
from contextlib import ExitStack

import pytest

from embedserve import Client
from loadtests.release import TODAY, Release
from tests.compatibility.history import History
from tests.support.system import frozen


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return Release.extract(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="session")
def run_released(release):
    """Runs the released code's Python with these arguments, and gives what it printed."""

    def run(*arguments):
        command = [*release.python, *map(str, arguments)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            output, _ = process.communicate()
        assert process.returncode == 0
        assert release.was_imported_by(process.pid)
        return output

    return run


@pytest.fixture(scope="session")
def released_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("released-data")


@pytest.fixture(scope="session")
def released_server(release, released_folder):
    with release.serve("--shards", "2", "--data-dir", released_folder) as server:
        assert release.was_imported_by(server.process.pid)
        for pid in shard_pids(server):
            assert release.was_imported_by(pid)
            assert release.was_imported_by(pid, "embedserve_kernels")
        yield server


@pytest.fixture(scope="session")
def history(released_server):
    with Client(released_server.address, timeout_s=60) as client:
        return History(client, released_server.address)


@pytest.fixture(scope="session")
def todays_server(release, released_server, released_folder, history, tmp_path_factory):
    """The copy is taken while the shards stand still, so it is what a kill would have left."""
    folder = tmp_path_factory.mktemp("todays") / "data"
    with ExitStack() as stack:
        for pid in shard_pids(released_server):
            stack.enter_context(frozen(pid))
        shutil.copytree(released_folder, folder)
    with TODAY.serve("--data-dir", folder) as server:
        assert not any(map(release.was_imported_by, [server.process.pid, *shard_pids(server)]))
        yield server
        assert server.stop() == 0
        assert "Traceback" not in server.log


def shard_pids(server):
    with Client(server.address, timeout_s=60) as client:
        return [shard.pid for shard in client.status().shards]
