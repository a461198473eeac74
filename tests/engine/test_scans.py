"""No scan outlasts its caller for long, whichever of its requests are lost or late."""

import time

import pytest

from embedserve.core.errors import FailedPrecondition, ResourceExhausted
from embedserve.core.limits import MAX_SCANS
from embedserve.core.scans import ScanCursor, ScanRequest
from embedserve.engine.scans import Scans
from tests.engine.helpers import defined, store_with, update


@pytest.fixture
def scans():
    store = store_with(defined(dim=1))
    store.tables[1].apply(update(store.catalog.tables[0], "set", [7], [[1]]))
    return Scans(store, 0, 1)


def request(scans, cursor=None, *, abandon=False, scan_id=0):
    table = scans._store.catalog.tables[0].ref
    return scans.page(ScanRequest(table, "", False, cursor or ScanCursor(), abandon, scan_id))


def test_a_scan_does_not_go_on_into_another_number_of_shards(scans):
    first, cursor = Scans(scans._store, 0, 3), ScanCursor()
    while cursor.shard == 0:
        cursor = request(first, cursor).next
    request(Scans(scans._store, 1, 3), cursor)
    with pytest.raises(FailedPrecondition, match="number of shards changed"):
        request(Scans(scans._store, 1, 2), cursor)


def test_a_repeat_of_the_first_request_opens_no_second_scan(scans):
    assert request(scans, scan_id=5) is request(scans, scan_id=5)
    assert len(scans) == 1


def test_a_first_request_that_comes_after_its_abandonment_opens_nothing(scans):
    request(scans, abandon=True, scan_id=5)
    with pytest.raises(FailedPrecondition):
        request(scans, scan_id=5)
    assert not len(scans)


def test_the_scan_of_a_caller_that_has_died_gives_way_to_a_new_one(scans, monkeypatch):
    dead, alive, *_ = (request(scans).next for _ in range(MAX_SCANS))
    with pytest.raises(ResourceExhausted):
        request(scans)
    later_s = time.monotonic() + 31
    monkeypatch.setattr(time, "monotonic", lambda: later_s)
    assert request(scans).keys.tolist() == [7]
    assert request(scans, alive).next is None
    with pytest.raises(FailedPrecondition, match="idle for too long"):
        request(scans, dead)
