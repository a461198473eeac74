import ast
import socket
from pathlib import Path

import numpy as np
import pytest

import embedserve
from embedserve.server.metrics.requests import RequestMetrics
from embedserve.v1.rows_pb2 import PushRequest
from embedserve.wire.addresses import Address
from tests.support import frames
from tests.support.checks import Scrape
from tests.support.raw import failure


def test_one_scrape_tells_what_the_whole_cluster_did(server, raw, new_table):
    table = new_table(2, "float16", deterministic=True)
    before = Scrape(server)
    table.add(np.arange(300) % 100, np.ones((300, 2)))
    table.add([0, 1], [[60_000, 0], [1, 0]], alpha=2)
    table.get(np.arange(50))
    failure(raw.rows.Push, PushRequest(updates=[{"table": {"name": "absent"}}]))
    after = Scrape(server)

    def rise(name, **labels):
        return after.total(name, **labels) - before.total(name, **labels)

    for name, expected in {
        "rows_pushed_total": 302,
        "rows_duplicate_total": 200,
        "rows_overflowed_total": 1,
        "rows_read_total": 50,
        "table_rows": 100,
        "table_deterministic": 1,
    }.items():
        assert after.total(name, table=table.name) == expected, name
    assert all(sample.value > 0 for sample in after.samples("table_size_bytes", table=table.name))
    assert rise("batch_rows_sum", operation="add") == 302
    assert rise("batch_rows_count", operation="lookup") == 3
    assert rise("duplicate_ratio_count") - rise("duplicate_ratio_bucket", le="0.5") == 3
    assert rise("requests_total", shard="gateway", method="Push", status="NOT_FOUND") == 1
    assert rise("requests_total", method="LookupStream", status="OK") == 3
    assert rise("request_duration_seconds_count", method="LookupStream") == 3
    kernel = {"operator": "index_add", "backend": "cpu", "mode": "deterministic"}
    assert rise("kernel_duration_seconds_sum", **kernel) > 0
    assert [sample.value for sample in after.samples("shard_up")] == [1, 1, 1]
    assert [sample.value for sample in after.samples("queue_depth")] == [0, 0, 0, 0]
    assert len({family.name for family in after.families}) == len(after.families)


def test_a_waiting_push_shows_as_queue_depth(server, new_table):
    table = new_table(1, deterministic=True)
    writers = [table.writer(group="job", rank=rank, world_size=2) for rank in range(2)]
    writers[0].add([1], [[1]])
    while (scrape := Scrape(server)).total("queue_depth") < 3:
        pass
    assert scrape.total("waiting_bytes") > 0
    writers[1].close()
    writers[0].close()


def test_a_name_stays_text_and_its_series_go_with_the_table(server, client):
    name = 'say "hi" \\n {ü} 表'
    client.create_table(name, 1).add([1], [[1]])
    assert Scrape(server).total("rows_pushed_total", table=name) == 1
    client.drop_table(name)
    assert "表" not in Scrape(server).text


@pytest.mark.parametrize(
    "sent",
    [frames.request(1, ("x", "y" * 20_000)), b"".join(map(frames.request, range(1, 19, 2)))],
    ids=["large headers", "a ninth stream"],
)
def test_the_stream_ports_own_limits_count_their_refusals(server, raw, sent):
    before, received = Scrape(server).total("limit_refusals_total", limit="http2"), b""
    with raw.shard(0, "stream_port") as port:
        address = Address.parse(port.address)
    with socket.create_connection(address, timeout=60) as peer:
        peer.sendall(frames.OPENING + sent)
        while not frames.verdicts(received):
            received += peer.recv(4_096)
    assert Scrape(server).total("limit_refusals_total", limit="http2") == before + 1


def test_every_refusal_in_the_source_names_a_limit_whose_series_starts_at_zero():
    known, unnamed = set(RequestMetrics().refusals), []
    for folder in ("core", "engine", "server", "wire"):
        for path in (Path(embedserve.__file__).parent / folder).rglob("*.py"):
            for call in ast.walk(ast.parse(path.read_text())):
                name = isinstance(call, ast.Call) and getattr(call.func, "id", "")
                if name in ("ResourceExhausted", "Overloaded"):
                    limit = next((k.value for k in call.keywords if k.arg == "limit"), None)
                    if limit is None or getattr(limit, "value", "") not in known:
                        unnamed += [] if isinstance(limit, ast.Attribute) else [(path, call.lineno)]
    assert not unnamed


def test_the_manual_names_every_limit(server, pytestconfig):
    page = (pytestconfig.rootpath / "docs/monitoring.md").read_text()
    limits = {sample.labels["limit"] for sample in Scrape(server).samples("limit_refusals_total")}
    assert "scan_backlog_bytes" in limits
    assert not {limit for limit in limits if f"`{limit}`" not in page}
