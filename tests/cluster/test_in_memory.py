import os
import signal

import numpy as np
import pytest

from embedserve import DataLoss, Incomplete
from loadtests.durability.victim import Victim
from tests.support.system import assert_nothing_is_left_of

KEYS = np.arange(64)
ONES = np.ones((64, 1), np.float32)


def test_a_restarted_shard_answers_data_loss_until_the_table_is_dropped():
    with Victim("--shards", "2", "--in-memory") as victim:
        client = victim.client
        assert os.getpriority(os.PRIO_PROCESS, victim.shards()[0].pid) == os.nice(0)
        for shard in (0, 1):
            table = client.create_table("items", 1)
            table.add(KEYS, ONES)
            assert (table.get(KEYS) == 1).all()
            victim.kill_shards(shard)
            assert "'items'" in victim.shards()[shard].problem
            table.alter(deterministic=True)  # a later catalog does not make it forget
            for call in (table.count, table.digest, lambda t=table: t.get(KEYS)):
                with pytest.raises(DataLoss, match="'items'"):
                    call()
            with pytest.raises((DataLoss, Incomplete)) as caught:
                table.add(KEYS, ONES)
            assert caught.value.status.name == "DATA_LOSS"
            table.drop()
            assert not victim.shards()[shard].problem

        # A terminal sends Ctrl-C to the whole process group.
        serve = victim.server.process
        os.killpg(serve.pid, signal.SIGINT)
        assert (serve.communicate()[0], serve.returncode) == ("", 0)
        assert "Traceback" not in victim.server.log
        assert_nothing_is_left_of(serve)
