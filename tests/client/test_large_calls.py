"""Calls with many repeated keys, or with more than one message holds."""

import numpy as np
import pytest

from embedserve import Normal
from tests.support.checks import Scrape, assert_same_bits


@pytest.mark.parametrize("initializer", [None, Normal()])
@pytest.mark.parametrize("count", [3_000, 100_000])
def test_skewed_keys_read_as_they_do_one_by_one(new_table, count, initializer):
    table, rng = new_table(64, "bfloat16", initializer=initializer), np.random.default_rng(0)
    table.set(np.arange(0, 400, 2), rng.normal(size=(200, 64)))
    each, keys = table.get(np.arange(400)), rng.zipf(1.2, (2, count)) % 400
    rows, found = table.get(keys, return_found=True)
    assert_same_bits(rows, each[keys])
    assert (found == (keys % 2 == 0)).all()
    assert rows.flags.writeable and found.flags.writeable


def test_shards_get_full_messages_however_many_share_a_call(server, new_table, client):
    table, keys = new_table(256), np.arange(9_000)  # 3 MiB for each of three shards
    rows, before = np.repeat(keys, 256).reshape(-1, 256), Scrape(server)
    table.set(keys, rows)
    assert (table.get(keys) == rows).all()
    after = Scrape(server)
    for method in ("PushStream", "LookupStream"):
        sent = [s.total("requests_total", shard="0", method=method) for s in (before, after)]
        assert sent[1] - sent[0] == (1 if client.is_direct else 3), method
