import numpy as np

from embedserve import Adagrad
from tests.support.checks import Scrape, refused

KEYS = np.arange(200)


def ones(keys):
    return np.ones((len(keys), 1), np.float32)


def test_the_least_recently_written_go_past_max_rows(server, new_table):
    table, kept = new_table(1, max_rows=100, optimizer=Adagrad(1)), KEYS[:5]
    for start in range(1000, 1400, 20):
        fresh = np.arange(start, start + 20)
        table.apply_gradients(fresh, ones(fresh))
        table.add(kept, ones(kept))
        table.get(np.arange(1000, 1020))  # reading is not writing
        assert table.count() <= 100
    assert table.count() == 100
    assert (table.get(kept) == 20).all()
    assert (table.get(fresh) == -1).all()  # as from cleared state, in a reused slot
    assert not table.contains(np.arange(1000, 1020)).any()
    assert Scrape(server).total("rows_evicted_total", table=table.name) == 305
    table.alter(max_rows=30)
    while table.count() > 30:
        pass
    assert table.count() == 30
    assert table.contains(kept).all()


def test_rows_expire_by_themselves(new_table):
    table = new_table(1, ttl_s=3600)
    table.set(KEYS, ones(KEYS))
    assert table.count() == 200
    table.alter(ttl_s=0.01)
    while table.count():
        pass
    assert not table.get(KEYS).any()


def test_a_key_is_admitted_with_its_min_countth_update(server, new_table):
    table = new_table(1, min_count=3, deterministic=True)
    table.add([1, 2, 2, 3, 3, 3], ones(range(6)))
    table.get([1, 1, 1])
    assert table.get([1, 2, 3]).ravel().tolist() == [0, 0, 3]
    table.set([4], [[7]])
    table.add([1, 2, 3, 4], ones(range(4)))
    assert table.get([1, 2, 3, 4]).ravel().tolist() == [0, 1, 4, 8]
    table.delete([1, 2])
    table.add([1, 2], ones(range(2)))
    assert table.contains([1, 2, 3, 4]).tolist() == [False, False, True, True]
    assert Scrape(server).total("rows_unadmitted_total", table=table.name) == 6


def test_policies_that_cannot_be_reproduced_say_why(new_table):
    with refused("INVALID_ARGUMENT", "ttl_s: what expires depends on the clock"):
        new_table(1, ttl_s=10, deterministic=True)
    capped = new_table(1, max_rows=10)
    with refused("INVALID_ARGUMENT", "max_rows: .* number of shards"):
        capped.alter(deterministic=True)
    with refused("INVALID_ARGUMENT", "created without ttl_s"):
        capped.alter(ttl_s=5)
    for bad in ({"ttl_s": 0}, {"max_rows": 0}, {"min_count": 1.5}):
        with refused("INVALID_ARGUMENT", f"{next(iter(bad))} must be"):
            new_table(1, **bad)
