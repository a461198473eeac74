"""Ctrl-C at every point of a call at which Python looks for signals."""

import itertools
import sys
from contextlib import contextmanager, suppress

import numpy as np
import pytest

KEYS, ONES = np.arange(12), np.ones((12, 1), np.float32)

pytestmark = [
    pytest.mark.routes("embedded", "direct"),
    # What Python says of a call or a generator that is interrupted before it starts, or as it ends.
    pytest.mark.filterwarnings("ignore:coroutine .* was never awaited"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]


@contextmanager
def interrupted_at(point):
    """Gives a list that is empty afterwards if the block had fewer points than that.

    The points are where a function of ours begins, and where a built-in one returns to ours.
    """
    struck, count = [], itertools.count()

    def strike(frame, event, _):
        is_ours = frame.f_globals.get("__name__", "").startswith("embedserve")
        if event in ("call", "c_return") and is_ours and next(count) == point:
            struck.append(point)
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        sys.setprofile(strike)
        try:
            yield struck
        finally:
            sys.setprofile(None)


@pytest.mark.parametrize(
    "group", [{}, {"group": "g", "rank": 0, "world_size": 1}], ids=["alone", "member"]
)
def test_a_writers_batch_is_sent_whole_or_not_at_all_and_it_goes_on(new_table, group):
    table, total = new_table(1, deterministic=True), 0
    with table.writer(window=1, **group) as writer:
        for point in itertools.count():
            with interrupted_at(point) as struck:
                writer.add(KEYS, ONES)
            writer.flush()
            (after,) = set(table.get(KEYS)[:, 0])
            assert after - total in (0, 1), point
            assert writer.step in (None, after), point
            total = after
            if not struck:
                break
    assert 0 < total < point


def test_a_single_push_never_lands_after_the_next_and_a_read_spoils_no_other(new_table):
    table = new_table(1)
    table.set(KEYS, ONES)
    for point in itertools.count():
        with interrupted_at(point) as struck:
            table.set(KEYS, -ONES)
            table.get(KEYS[::-1])
        table.set(KEYS, KEYS[:, None] + point)
        assert (table.get(KEYS)[:, 0] == KEYS + point).all(), point
        if not struck:
            break
