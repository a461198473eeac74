"""Calls with many repeated keys, or with more than one message holds."""

import numpy as np
import pytest

from embedserve import Normal
from embedserve.core.definition import define_table
from embedserve.core.hashing import shard_of
from embedserve.core.limits import PART_BYTES
from embedserve.core.updates import Operation, checked_update
from embedserve.routing.link import Link
from embedserve.routing.pushes import split_into_parts
from tests.support.checks import Scrape, assert_same_bits

pytestmark = pytest.mark.routes("direct", "gateway")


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


def test_keys_that_all_belong_to_one_shard_still_go_in_small_messages():
    table, keys = define_table("t", 64), np.arange(200_000)
    keys = keys[shard_of(keys, 3) == 1]
    update = checked_update(table, Operation.SET, keys, np.ones((len(keys), 64), np.float32))
    parts = split_into_parts([update], 3)
    assert max(piece.size_bytes for (piece,) in parts) < 1.1 * PART_BYTES
    assert sum(len(piece.keys) for (piece,) in parts) == len(keys)


def test_narrow_rows_in_large_bags_go_in_small_messages(new_table, monkeypatch):
    table, sizes, send = new_table(1), [], Link.send

    def noting(link, request):
        sizes.append(sum(map(len, request.message)))
        send(link, request)

    table.set([0], [[1]])
    monkeypatch.setattr(Link, "send", noting)
    assert (table.pool(np.zeros((1_000, 1_000), int)) == 1_000).all()
    assert max(sizes) < PART_BYTES
