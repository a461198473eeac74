"""Shape files and traces, and runs of them in this process."""

from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedserve import Client, InvalidArgument, NotFound, ResourceExhausted
from embedserve.loadtest import SHIPPED_SHAPES, Settings, Shape, TableShape, load_shape, run, trace
from embedserve.loadtest.trace import read_trace
from embedserve.loadtest.traffic import Traffic

TABLE = '[[table]]\nname = "a"\nrows = 9\ndim = 4\nbatch = 2\n'
MIXED = (
    TableShape("plain", rows=300, dim=3, batch=20, dtype="int32"),
    TableShape("bags", rows=50, dim=5, batch=21, dtype="bfloat16", bag_size=4, zipf_exponent=1.1),
)
RECORDED = {
    "plain": [[-5, 2**62, 7, 7], [], None, [7]],
    "bags": [[[1, 2], [], [900]], [[3]], [], [[-1, 1, 1, 1, 1, 1]]],
}


def run_shape(client, tables, read_share=0.5, **settings):
    """Exactly 40 requests, on a clock that stands still."""
    shape, before = Shape("s", read_share, tuple(tables)), client.list_tables()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("embedserve.loadtest.pacing.Clock.sleep", lambda *_: None)
        patch.setattr("embedserve.loadtest.pacing.Clock.now", lambda _: 0.0)
        try:
            return run(client, Settings(shape=shape, warmup_s=0, duration_s=1, rate=40, **settings))
        finally:
            assert client.list_tables() == before


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "file"
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path, row_group_size=3)
        else:
            path.write_bytes(content.encode())
        return str(path)

    return save


def test_the_shipped_shapes():
    assert SHIPPED_SHAPES == ["dlrm", "two-tower"]
    tables = load_shape("dlrm").tables
    assert (len(tables), sum(table.rows for table in tables)) == (26, 204_184_588)
    assert (sum(table.bag_size for table in tables), {table.dim for table in tables}) == (
        214,
        {128},
    )


@pytest.mark.parametrize("name", SHIPPED_SHAPES)
def test_a_shipped_shape_runs(client, name):
    shape = load_shape(name).with_at_most(100)
    report = run_shape(client, shape.tables, shape.read_share)
    assert report.verified and report.total.rows == 40 * sum(t.batch for t in shape.tables)


def test_a_file_as_windows_saves_it(saved):
    shape = load_shape(saved("\ufeffread_share = 0.5\r\n" + TABLE.replace("\n", "\r\n")))
    assert shape == Shape("file", 0.5, (TableShape("a", 9, 4, 2),))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "needs table"),
        ("table = []", "number of tables"),
        (TABLE.replace("[[table]]", "[table]"), r"begin with \[\[table\]\]"),
        (TABLE + "read_share = 1", "table 'a' has the key 'read_share'"),
        (TABLE + "bag_size = 0", "table 'a': bag_size must be"),
        (TABLE + "zipf_exponent = nan", "zipf_exponent must be"),
        (TABLE + "dtype = 'float8'", "table 'a': .*float8"),
        (TABLE + "dtype = 'int32'\nbag_size = 2", "bags need a float"),
        (TABLE + "live = 'yes'", "live must be"),
        (TABLE.replace("dim = 4\n", ""), "needs dim"),
        (TABLE * 2, "given twice"),
        ("read_share = 2\n" + TABLE, "read_share must be a number"),
        ("read_share = 0.9\n" + TABLE + "live = true", "only read"),
        ("rows = ", "file: Invalid value"),
    ],
)
def test_a_bad_shape_says_what_is_wrong(saved, text, complaint):
    with pytest.raises(InvalidArgument, match=complaint):
        load_shape(saved(text))


def test_the_server_counts_what_the_report_says(client):
    def totals():
        shards = client.status().shards
        return np.sum([(shard.rows_read, shard.rows_pushed) for shard in shards], axis=0)

    before = totals()
    report = run_shape(client, MIXED, concurrency=1)
    assert report.verified and report.scratch_rows == 350
    assert {name: m.rows for name, m in report.operations.items()} == {"lookup": 820, "push": 820}
    assert (totals() - before).tolist() == [820 + 350 + 50, 820 + 350]


@pytest.mark.parametrize("is_replayed", [False, True])
@pytest.mark.parametrize(("operation", "table"), [("add", "plain"), ("gradients", "bags")])
def test_one_lost_push_fails_the_run(client, monkeypatch, saved, is_replayed, operation, table):
    push_many, calls = Client.push_many, Counter()

    def losing(self, batches, kind):
        calls[kind] += 1
        if (kind, calls[kind]) != (operation, 1):
            push_many(self, batches, kind)

    monkeypatch.setattr(Client, "push_many", losing)
    replay = saved(RECORDED) if is_replayed else None
    report = run_shape(client, MIXED, replay=replay, concurrency=1)  # so that one push is the first
    assert {difference.split(":")[0] for difference in report.differences} == {table}


def test_a_live_table_is_only_read(client, new_table):
    table = new_table(3)
    table.set([0], np.ones((1, 3)))
    digest, live = table.digest(), TableShape(table.name, rows=1, batch=5, live=True)
    report = run_shape(client, [live, MIXED[0]], concurrency=1)
    assert report.verified and report.scratch_rows == 300 and table.digest() == digest
    assert report.operations["lookup"].rows == 20 * 25 and report.operations["push"].rows == 20 * 20
    with pytest.raises(InvalidArgument, match="has the dim 3, and the shape says 4"):
        run_shape(client, [MIXED[0], replace(live, dim=4)])
    with pytest.raises(NotFound):
        run_shape(client, [replace(live, name="absent")], 1)


def test_it_says_when_the_keys_drawn_for_a_live_table_have_no_rows(client, new_table):
    table = new_table(1)
    table.set(np.arange(10), np.ones((10, 1)))
    for rows, has_note in ((10, False), (1000, True)):
        report = run_shape(client, [TableShape(table.name, rows, batch=5, live=True)], 1)
        assert any("had no row" in note for note in report.notes) == has_note


def test_tables_that_cannot_fit_are_refused_before_any_is_filled(client):
    with pytest.raises(ResourceExhausted, match="--max-rows"):
        run_shape(client, [TableShape("huge", rows=10**9, dim=4096)])


def test_a_trace_is_read_in_order_with_its_bags(saved):
    read = read_trace(saved(RECORDED | {"time": [1, 2, 3, 4]}), Shape("s", 1, MIXED))
    assert "['time']" in read.notes[0]
    settings = Settings(concurrency=1, batch=6, dim=1, bag_size=3)

    def requests(name):
        reads = Traffic(settings, recorded=read.tables[name]).reads(0)
        return [(keys.tolist(), offsets.tolist()) for keys, offsets in islice(reads, 5)]

    first = ([1, 2, 900], [0, 2, 2])
    assert requests("bags") == [first, ([3], [0]), ([], []), ([-1, 1, 1, 1, 1, 1], [0]), first]
    assert requests("plain")[:4] == [([-5, 2**62, 7, 7], [0, 3]), ([], []), ([], []), ([7], [0])]


@pytest.mark.parametrize(
    "column",
    [
        pa.array([3, None, 2**64 - 1], pa.uint64()),
        pa.array([[3], None, [-1]], pa.large_list(pa.int8())),
        pa.array([3, None, -1]).dictionary_encode(),
    ],
)
def test_any_integers_will_do_under_any_name(saved, column):
    read = read_trace(saved({"a.b": column}), Shape("s", 1, (TableShape("a.b"),)))
    assert [keys.tolist() for keys in read.tables["a.b"].keys] == [[3], [], [-1]]


def test_a_long_trace_is_cut_short_and_says_so(saved, monkeypatch):
    monkeypatch.setattr(trace, "_MOST_KEYS", 10)
    read = read_trace(saved({"a": list(range(30))}), Shape("s", 1, (TableShape("a"),)))
    assert len(read.tables["a"].keys) == 6 and "first 6 requests" in read.notes[0]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("a\n1\n", "as Parquet"),
        ({"b": [1]}, r"no column is named 'a'; it has \['b'\]"),
        ({"a": [1.0]}, "has the type double"),
        ({"a": [["SKU-1"]]}, "hash_keys"),
        ({"a": [[1, None]]}, "a null inside"),
        ({"a": [[[1]]]}, "needs a bag_size"),
        ({"a": pa.array([], pa.int64())}, "no requests"),
        ({"a": pa.array([None], pa.int64())}, "no keys"),
    ],
)
def test_a_bad_trace_says_what_is_wrong(saved, content, complaint):
    with pytest.raises(InvalidArgument, match=complaint):
        read_trace(saved(content), Shape("s", 1, (TableShape("a"),)))


def test_a_folder_is_read_in_order_and_each_file_must_have_the_columns(tmp_path):
    shape = Shape("s", 1, (TableShape("a"),))
    (tmp_path / "_SUCCESS").touch()
    for number in (1, 0):
        pq.write_table(pa.table({"a": [number]}), tmp_path / f"part-{number}.parquet")
    assert read_trace(str(tmp_path), shape).tables["a"].keys.flat.tolist() == [0, 1]
    for columns, kind in (({"b": [2]}, "absent"), ({"a": [2.0**60]}, "double")):
        pq.write_table(pa.table(columns), tmp_path / "part-2.parquet")
        with pytest.raises(InvalidArgument, match=f"'a' is {kind} in part-2.parquet, and int64"):
            read_trace(str(tmp_path), shape)


def test_recorded_keys_get_rows_and_are_pushed_and_verified(client, saved):
    # Either worker may get all the turns, so each must have a request with keys. A third would not.
    report = run_shape(client, MIXED, replay=saved(RECORDED), concurrency=2)
    assert report.verified and report.scratch_rows == 350 + 4
    assert report.operations["push"].rows > 0
    assert {process.missed_share for process in report.curve[0].server} - {None} == {0}


def test_recorded_requests_without_keys_are_not_counted(client, new_table, saved):
    table = new_table(1)
    path = saved({table.name: [[5], None, [], [6, 7]]})
    report = run_shape(client, [TableShape(table.name, live=True)], 1, replay=path, concurrency=1)
    assert (report.total.requests, report.total.rows) == (20, 30)
    assert any(note.startswith("50.00% of the trace's requests") for note in report.notes)


def test_a_live_table_gets_exactly_the_recorded_keys(client, new_table, saved):
    table = new_table(1)
    path = saved({table.name: [[5, 5, 6], [-7]]})
    run_shape(client, [TableShape(table.name, live=True)], 1, replay=path, concurrency=1)
    assert {each.key for each in table.hot_keys().keys} == {5, 6, -7}
    (counted,) = (each for each in client.activity().tables if each.name == table.name)
    assert counted.rows_read == counted.rows_missed == 80
