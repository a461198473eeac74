"""A torn tail is dropped. Anything else stops the start, names the file and changes nothing."""

import struct
from contextlib import closing
from dataclasses import dataclass

import pytest

from embedserve.core.errors import DataLoss, FailedPrecondition
from embedserve.engine.storage import encoding, records
from embedserve.engine.storage.entries import Committed
from embedserve.engine.storage.records import FILE_HEADER_BYTES, RecordReader
from loadtests.simulation.machine.disk import SECTOR
from tests.storage.cluster import ROOT, Cluster, count, counted, total, total_on

SHARD = ROOT / "generation-0001/shard-0000"


def logs(disk):
    return [SHARD / name for name in disk.names(SHARD) if name.startswith("log-")]


def without_locks(disk):
    return {path: data for path, data in disk.files().items() if not path.name.endswith("lock")}


def record_starts(disk, path):
    with closing(RecordReader(disk, path, b"WLOG")) as reader:
        return [record.start for record in reader.survivors(FILE_HEADER_BYTES)]


def changed(disk, path, data):
    disk = disk.after_kill()
    if data is None:
        disk.remove(path)
    else:
        disk.put(path, data)
    return disk


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]


def assert_refused(disk, path, error=(DataLoss, FailedPrecondition), saying="", **options):
    before = without_locks(disk)
    with pytest.raises(error) as refusal:
        Cluster(disk, **options)
    assert str(path) in str(refusal.value)
    assert saying in str(refusal.value)
    assert without_locks(disk) == before


@pytest.fixture
def closed(disk):
    """A checkpoint and three segments, left by clean stops."""
    with counted(disk, 2) as cluster:
        cluster.checkpoint()
        count(cluster, 2)
    for _ in range(2):
        with Cluster(disk) as cluster:
            count(cluster, 2)
    assert len(logs(disk)) == 3
    return disk


def killed(disk, pushes, fsync):
    """One open segment, with nothing in it but pushes."""
    counted(disk).close()
    with Cluster(disk, fsync=fsync) as cluster:
        count(cluster, pushes)
        left = disk.after_kill()
    path = logs(left)[-1]
    return left, path, left.node(path).now, record_starts(left, path)


def test_every_flipped_byte_of_every_file_is_refused(disk):
    with counted(disk, 1) as cluster:
        cluster.checkpoint()
        count(cluster)
    files = without_locks(disk)
    assert len(files) == 4
    for path, data in files.items():
        for at in range(len(data)):
            assert_refused(changed(disk, path, flipped(data, at)), path)
    assert total_on(disk) == 2


def test_every_file_cut_short_or_missing_is_refused(closed):
    for path, data in without_locks(closed).items():
        assert_refused(changed(closed, path, None), path, DataLoss, "missing")
        for length in {*range(0, len(data), 24), FILE_HEADER_BYTES, len(data) - 1}:
            assert_refused(changed(closed, path, data[:length]), path, DataLoss)
    assert total_on(closed) == 8


@pytest.mark.parametrize("shard_count", [None, 2])
def test_a_middle_segment_removed_swapped_or_cut_at_a_record_is_refused(closed, shard_count):
    _, middle, last = logs(closed)
    files = closed.files()
    swapped = changed(changed(closed, middle, files[last]), last, files[middle])
    cut = changed(closed, middle, files[middle][: record_starts(closed, middle)[1]])
    assert_refused(changed(closed, middle, None), middle, saying="missing", shard_count=shard_count)
    assert_refused(swapped, middle, saying="is not the file", shard_count=shard_count)
    assert_refused(cut, middle, saying="cut short", shard_count=shard_count)


@pytest.mark.parametrize("folder", [SHARD, SHARD.parent])
def test_a_missing_folder_is_refused(closed, folder):
    assert_refused(changed(closed, folder, None), folder, DataLoss, "missing")


def test_swapped_shard_folders_are_refused(disk):
    counted(disk, 1, shard_count=2).close()
    other, aside = SHARD.with_name("shard-0001"), SHARD.with_name("aside")
    for old, new in [(SHARD, aside), (other, SHARD), (aside, other)]:
        disk.rename(old, new)
    assert_refused(disk, SHARD / "manifest", DataLoss, "another shard")


def test_the_open_segment_may_not_be_missing(disk):
    disk, path, _, _ = killed(disk, 2, "always")
    assert_refused(changed(disk, path, None), path, DataLoss, "missing")


@pytest.mark.parametrize("fsync", ["always", "interval"])
def test_a_flipped_byte_in_the_open_segment_passes_only_in_its_last_record(disk, fsync):
    disk, path, data, starts = killed(disk, 2, fsync)
    for at in range(starts[-1]):
        assert_refused(changed(disk, path, flipped(data, at)), path)
    for at in range(starts[-1], len(data), 7):
        assert total_on(changed(disk, path, flipped(data, at))) == 1


def test_a_torn_last_record_is_dropped_for_good(disk, caplog):
    disk, path, data, starts = killed(disk, 3, "always")
    for length in range(starts[-1] + 1, len(data), 5):
        torn = changed(disk, path, data[:length])
        with Cluster(torn) as cluster:
            assert total(cluster) == 2
            count(cluster, 2)
            again = torn.after_kill()
        assert total_on(again) == 4
    assert f"{path}: dropped a torn tail" in caplog.text


@pytest.mark.parametrize("tail", [bytes(5000), b"\xff" * 3, b"junk" * 300])
def test_junk_after_the_last_record_is_dropped(disk, tail):
    disk, path, data, _ = killed(disk, 3, "always")
    assert total_on(changed(disk, path, data + tail)) == 3


def test_records_swapped_or_repeated_within_a_segment_are_refused(disk):
    disk, path, data, (a, b, c) = killed(disk, 3, "interval")
    for wrong in (
        data[:a] + data[b:c] + data[a:b] + data[c:],
        data + data[c:],
        data[:b] + data[c:],
    ):
        assert_refused(changed(disk, path, wrong), path, DataLoss)


@pytest.mark.parametrize("fsync", ["always", "interval"])
def test_a_blank_sector_is_a_tear_only_if_it_was_never_synced(disk, fsync, monkeypatch):
    monkeypatch.setattr(records, "_SEARCH_BYTES", 100)  # so that marks straddle the blocks searched
    disk, path, data, starts = killed(disk, 9, fsync)
    holed = changed(disk, path, data[:SECTOR] + bytes(SECTOR) + data[2 * SECTOR :])
    if fsync == "always":
        assert_refused(holed, path, DataLoss)
    else:
        assert total_on(holed) == sum(start <= SECTOR for start in starts) - 1


def test_a_newer_format_is_refused_in_any_file(closed):
    newer = struct.pack("<I", records.FORMAT_VERSION + 1)
    for path, data in without_locks(closed).items():
        disk = changed(closed, path, data[:8] + newer + data[12:])
        assert_refused(disk, path, FailedPrecondition, "format version 2")


@dataclass
class FromTheFuture:
    pass


@pytest.mark.parametrize(
    "entry",
    [
        FromTheFuture(),
        Committed(1, [{"table": 1, "operation": "fold", "keys": []}], [], []),
        Committed(1, [{"table": 1, "operation": "add", "keys": [], "decay": 1}], [], []),
    ],
)
def test_an_intact_record_that_means_nothing_yet_is_refused(disk, entry, monkeypatch):
    monkeypatch.setitem(encoding._field_names, FromTheFuture, [])
    monkeypatch.setitem(encoding._tags, FromTheFuture, "FromTheFuture")
    with counted(disk) as cluster:
        cluster.shards[0]._journal.append(entry, 1, must_sync=True)
    assert_refused(disk, logs(disk)[-1], FailedPrecondition, "newer embedserve")
