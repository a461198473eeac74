import errno
import subprocess
from contextlib import suppress

import numpy as np
import pytest

from embedserve import Incomplete, ResourceExhausted
from loadtests.durability.victim import Victim, wait_until
from tests.support.system import at_sync, isolated

KEYS = np.arange(1_000)
ONES = np.ones((1_000, 16), np.float32)


def fill_up(path):
    with pytest.raises(OSError) as caught:
        path.write_bytes(bytes(32 << 20))
    assert caught.value.errno == errno.ENOSPC


@isolated
def test_a_full_disk_refuses_writes_serves_reads_and_recovers(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", tmp_path], check=True)
    with Victim("--shards", "1", "--data-dir", tmp_path / "data") as victim:
        table = victim.client.create_table("items", 16)
        table.add(KEYS, ONES)
        fill_up(tmp_path / "ballast")

        def check_only_reads_work():
            assert table.contains(KEYS).all()
            with pytest.raises(ResourceExhausted, match="No space left"):
                table.add(KEYS, ONES)
            assert (table.get(KEYS) == 1).all()
            assert victim.shards()[0].problem

        check_only_reads_work()
        with pytest.raises(ResourceExhausted):
            victim.client.snapshot("no room")
        victim.kill_shards(0)
        victim.shards()
        check_only_reads_work()

        (tmp_path / "ballast").unlink()
        wait_until(lambda: not victim.shards()[0].problem, "it takes writes again")
        table.add(KEYS, ONES)
        assert (table.get(KEYS) == 2).all()
        assert victim.client.list_snapshots() == []

        # A stop that cannot flush what was acknowledged must not pass for a clean one.
        with at_sync(victim.shards()[0].pid, "error=EIO"):
            with suppress(Incomplete):
                table.add(KEYS, ONES)
            assert victim.server.stop() == 1
        assert "Input/output error" in victim.server.log.splitlines()[-1]
