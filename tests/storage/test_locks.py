"""One server a directory and one process a shard, on a real filesystem."""

import fcntl
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from embedserve.core.errors import FailedPrecondition, InvalidArgument, Unavailable
from embedserve.engine.storage import locks
from embedserve.engine.storage.data_directory import DataDirectory
from embedserve.engine.storage.shard_storage import ShardStorage
from tests.engine.helpers import DEVICE
from tests.storage.cluster import Cluster, count, counted, total

HOLD_DIRECTORY = """
import pathlib, sys
from embedserve.engine.storage.data_directory import DataDirectory
directory = DataDirectory.open(pathlib.Path(sys.argv[1]), None, 1)
print("torch" in sys.modules, flush=True)
sys.stdin.read()
"""

PUSH_FOR_EVER = """
import itertools, pathlib, sys
from tests.storage.cluster import commit, DEVICE, Commit, ShardStorage, update
shard = ShardStorage.open(pathlib.Path(sys.argv[1]), 0, 1, DEVICE, "interval", sys.argv[2])
push = Commit(1, [update(shard.store.catalog.by_name["n"], "add", [7], [[1]])])
for acknowledged in itertools.count(1):
    commit(shard, push)
    print(acknowledged, flush=True)
"""


@contextmanager
def running(program, *arguments, cwd):
    command, pipe = [sys.executable, "-c", program, *map(str, arguments)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=cwd) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_second_server_is_refused_until_the_first_has_died(tmp_path, pytestconfig):
    with running(HOLD_DIRECTORY, tmp_path, cwd=pytestconfig.rootpath) as first:
        assert first.stdout.readline() == "False\n", "a gateway should not wait for torch"
        with pytest.raises(FailedPrecondition, match=f"another server .* {tmp_path}"):
            DataDirectory.open(tmp_path, 2, 1)
    with closing(DataDirectory.open(tmp_path, None, 5)) as directory:
        assert directory.shard_count == 1


def test_a_replacement_waits_for_the_shard_to_die(tmp_path, pytestconfig, monkeypatch):
    with counted(root=tmp_path) as cluster:
        cluster.shards[0].close()
        run = cluster.directory.run
        with running(PUSH_FOR_EVER, tmp_path, run, cwd=pytestconfig.rootpath) as old:
            while int(old.stdout.readline()) < 200:
                pass
            old.send_signal(signal.SIGSTOP)
            with pytest.raises(Unavailable, match="shard-0000/lock"):
                cluster.open_shard(0)

            monkeypatch.setattr(locks, "WAIT_S", 60)
            with ThreadPoolExecutor() as pool:
                replacement = pool.submit(cluster.open_shard, 0)
                old.send_signal(signal.SIGCONT)
                acknowledged = int(old.stdout.readline())
                old.kill()
            acknowledged = max(map(int, [acknowledged, *old.stdout.read().split()]))
        with closing(replacement.result()) as cluster.shards[0]:
            assert acknowledged <= total(cluster) <= acknowledged + 1


def test_a_shard_of_an_earlier_run_cannot_start(tmp_path):
    with counted(root=tmp_path) as earlier:
        pass
    later = DataDirectory.open(tmp_path, None, 1)
    with closing(later), pytest.raises(FailedPrecondition, match="later run"):
        earlier.open_shard(0)


def test_a_repartition_waits_for_the_old_shards(tmp_path):
    with counted(root=tmp_path, pushes=1) as cluster:
        cluster.directory.close()
        with pytest.raises(Unavailable, match="shard-0000/lock"):
            DataDirectory.open(tmp_path, 2, 1)
        count(cluster)
    with Cluster(root=tmp_path, shard_count=2) as cluster:
        assert total(cluster) == 2


def lose_by_expiry(cluster):
    """As a file server does to a client that has gone quiet."""
    fcntl.flock(cluster.shards[0]._folder.lock._file._fd, fcntl.LOCK_UN)


def lose_the_file(cluster):
    (cluster.folder() / "lock").unlink()


def lose_the_folder(cluster):
    aside = cluster.folder().rename(cluster.root.parent / "aside")
    shutil.copytree(aside, cluster.folder())


@pytest.mark.parametrize("lose", [lose_by_expiry, lose_the_file, lose_the_folder])
@pytest.mark.parametrize("attempt", [count, Cluster.checkpoint])
def test_a_replaced_shard_that_is_still_alive_cannot_write(tmp_path, lose, attempt):
    root = tmp_path / "data"
    with counted(root=root, pushes=2, fsync="interval") as cluster:
        (old,) = cluster.shards
        assert old.halted is None
        lose(cluster)
        with closing(cluster.open_shard(0)) as new:
            with pytest.raises(Unavailable, match="is lost"):
                attempt(cluster)
            assert "is lost" in old.halted
            assert total(cluster) == 2
            cluster.shards = [new]
            count(cluster)
            old.close()
    with Cluster(root=root) as cluster:
        assert total(cluster) == 3


def test_a_shard_replaced_during_a_checkpoint_cannot_publish_it(tmp_path):
    with counted(root=tmp_path, pushes=2) as cluster:
        (old,), steps = cluster.shards, []

        def exclusively(step):
            steps.append(step())
            if len(steps) == 2:
                lose_by_expiry(cluster)
                cluster.shards = [cluster.open_shard(0)]
                count(cluster)
            return steps[-1]

        with pytest.raises(Unavailable, match="is lost"):
            old.checkpoint(exclusively)
        cluster.shards[0].close()
    with Cluster(root=tmp_path) as cluster:
        assert total(cluster) == 3


def test_a_folder_with_other_things_in_it_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(FailedPrecondition, match=r"holds 'thesis\.tex'"):
        DataDirectory.open(tmp_path, None, 1)
    with pytest.raises(FailedPrecondition, match=r"thesis\.tex.*Not a directory"):
        DataDirectory.open(tmp_path / "thesis.tex", None, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_new_volume_counts_as_empty_and_a_relative_path_is_resolved(tmp_path, monkeypatch):
    (tmp_path / "volume/lost+found").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with closing(DataDirectory.open((tmp_path / "volume").relative_to(tmp_path), None, 3)) as new:
        assert (new.root, new.shard_count) == (tmp_path / "volume", 3)
        with pytest.raises(FailedPrecondition, match="has 3 shards"):
            ShardStorage.open(new.root, 0, 2, DEVICE, "always", new.run)


@pytest.mark.parametrize("shard_count", [0, -1, 1025])
def test_a_shard_count_out_of_range_is_refused(tmp_path, shard_count):
    with pytest.raises(InvalidArgument, match="number of shards"):
        DataDirectory.open(tmp_path, shard_count, 1)
