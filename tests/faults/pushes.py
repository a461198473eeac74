"""Leaves a push half applied, however slow the machine is."""

import numpy as np
import pytest

from embedserve import Incomplete
from loadtests.durability.victim import wait_until


def half_applied(writer, keys, has_reached_shard_0):
    """Add 1 to `keys` while shard 1 is frozen, and give the failure.

    A writer's push has no deadline of its own, so shard 0 applies its share however late.
    """
    writer.add(keys, np.ones((len(keys), 1), np.float32))
    wait_until(has_reached_shard_0, "shard 0 has applied its share")
    with pytest.raises(Incomplete) as caught:
        writer.flush(timeout_s=0.2)
    return caught.value
