"""Hot keys, misses and last writes, as a client and a scrape see them."""

import time
from contextlib import suppress

import numpy as np
import pytest

from embedserve import InvalidArgument, MissingKey, Normal, NotFound, ResourceExhausted
from embedserve.core.hashing import shard_of
from loadtests.keys import zipf
from tests.support.checks import Scrape
from tests.support.patience import outwait_the_next_fade

everywhere = pytest.mark.routes("embedded", "direct", "gateway")


def activity_of(client, table):
    (found,) = (each for each in client.activity().tables if each.name == table.name)
    return found


@everywhere
def test_hot_keys_and_the_shard_that_carries_them(new_table):
    table, keys = new_table(1), np.repeat([-7, 2**62, 3, 4], [12_000, 6000, 1500, 500])
    assert (table.hot_keys().keys, table.hot_keys().shard_shares) == ([], [0, 0, 0])
    outwait_the_next_fade(table)
    table.get(keys)
    table.add([9, 9, 8], np.ones((3, 1)))
    hot = table.hot_keys(3)
    assert [each.key for each in hot.keys] == [-7, 2**62, 3]
    assert [each.share for each in hot.keys] == pytest.approx([0.6, 0.3, 0.075], rel=0.15)
    assert [each.shard for each in hot.keys] == shard_of(np.array([-7, 2**62, 3]), 3).tolist()
    carried = np.bincount(shard_of(keys, 3), minlength=3) / len(keys)
    assert hot.shard_shares == pytest.approx(carried, abs=0.01)
    assert {each.key for each in table.hot_keys(pushed=True).keys} <= {8, 9}


def test_the_ten_hottest_of_zipf_keys(new_table):
    table, batches = new_table(1), zipf(np.random.default_rng(0), 100_000, (300, 2000))
    outwait_the_next_fade(table)
    for keys in batches:
        table.get(keys)
    keys, counts = np.unique(batches, return_counts=True)
    hot = table.hot_keys()
    assert len({each.key for each in hot.keys} & set(keys[np.argsort(-counts)[:10]])) >= 9
    assert hot.sampled < batches.size / 3


def test_hot_keys_refuses_bad_calls(new_table):
    table = new_table()
    for k in (0, 1001, 1.5):
        with pytest.raises(InvalidArgument, match="k must be"):
            table.hot_keys(k)
    table.drop()
    with pytest.raises(NotFound):
        table.hot_keys()


@everywhere
@pytest.mark.parametrize("options", [{}, {"initializer": Normal(seed=1)}, {"dtype": "float16"}])
def test_every_kind_of_read_counts_its_misses(client, new_table, options):
    table, keys = new_table(2, **options), np.array([1, 2, 3, 50, 50, 51, 52])
    table.set([1, 2, 3], np.ones((3, 2)))
    table.set_projection("p", np.ones((2, 1)))
    reads = [
        lambda: table.get(keys),
        lambda: table.get(keys, missing="zeros"),
        lambda: table.get(keys, return_found=True),
        lambda: table.get(keys, projection="p"),
        lambda: table.pool(keys, [0, 4]),
        lambda: table.pool(keys, [0, 4], mode="mean"),
        lambda: table.get(keys, missing="error"),
    ]
    for read in reads:
        for _ in range(4):  # a shape that repeats takes the short cut
            with suppress(MissingKey):
                read()
    table.contains(keys)
    counted = activity_of(client, table)
    assert (counted.rows_read, counted.rows_missed) == (7 * 4 * len(reads), 4 * 4 * len(reads))


def test_the_padding_key_is_neither_missed_nor_hot(client, new_table):
    table = new_table(1, padding_key=0)
    outwait_the_next_fade(table)
    table.get([0, 0, 0, 5])
    table.pool([0, 0, 5], [0])
    assert activity_of(client, table).rows_missed == 2
    assert [(each.key, each.share) for each in table.hot_keys().keys] == [(5, 1)]


def test_the_last_write_is_a_push_a_delete_or_new_rows(client, new_table):
    table, staged = new_table(1), new_table(1)
    assert activity_of(client, table).last_write_ms == 0
    for write in (
        lambda: table.add([1], [[1]]),
        lambda: table.delete([1]),
        lambda: staged.rename(table.name, replace=True),
    ):
        time.sleep(0.003)
        before_ms = time.time_ns() // 10**6
        write()
        written_ms = activity_of(client, table).last_write_ms
        assert before_ms <= written_ms <= client.activity().time_ms
        time.sleep(0.003)
        table.get([1])
        assert activity_of(client, table).last_write_ms == written_ms


def test_a_first_publish_is_a_write(client, new_table):
    staged = new_table(1)
    staged.set([1], [[1]])
    before_ms = time.time_ns() // 10**6
    client.publish("fresh", {"fresh": staged.name})
    live = client.table("fresh")
    written_ms = activity_of(client, live).last_write_ms
    live.drop()
    assert written_ms >= before_ms


@pytest.mark.routes("direct")
def test_a_scrape_has_misses_last_writes_and_processes(server, client, new_table):
    table, began_s = new_table(1), time.time()
    table.set([1], [[1]])
    table.get(np.arange(10))
    scrape = Scrape(server)
    assert scrape.total("rows_missed_total", table=table.name) == 9
    written = scrape.samples("table_last_write_timestamp_seconds", table=table.name)
    assert sorted(began_s <= sample.value <= time.time() for sample in written) == [0, 0, 1]
    pids = {str(shard.id): shard.pid for shard in client.status().shards}
    for name, pid in (pids | {"gateway": server.process.pid}).items():
        process = pytest.importorskip("psutil").Process(pid)
        resident_bytes = scrape.total("process_resident_memory_bytes", shard=name)
        assert resident_bytes == pytest.approx(process.memory_info().rss, rel=0.1)
        cpu_s = scrape.total("process_cpu_seconds_total", shard=name)
        assert cpu_s == pytest.approx(sum(process.cpu_times()[:2]), abs=1)


@pytest.mark.routes("direct")
def test_fixed_limits_count_their_refusals(server, client, new_table):
    table, before = new_table(1), Scrape(server)
    table.set(np.arange(100), np.ones((100, 1)))
    for number in range(16):
        table.set_projection(str(number), [[1]])
    scans = [table.scan() for _ in range(33)]
    refused = {
        "projections": lambda: table.set_projection("one more", [[1]]),
        "scans": lambda: [next(scan) for scan in scans],
    }
    for limit, call in refused.items():
        assert before.samples("limit_refusals_total", limit=limit, shard="gateway")
        with pytest.raises(ResourceExhausted) as caught:
            call()
        assert caught.value.limit == limit
    for scan in scans:
        scan.close()
    after = Scrape(server)
    for limit in refused:
        counts = [each.total("limit_refusals_total", limit=limit) for each in (before, after)]
        assert counts[1] > counts[0]
