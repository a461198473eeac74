"""examples/node/rank.js, which reads from the shards by the words of the protos."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from loadtests.durability.victim import wait_until
from tests.client.test_vectors import POOLING, VECTORS, vectors_table
from tests.deploy.tools import run
from tests.support.checks import Scrape
from tests.support.node import EXAMPLE, node_ranker

pytestmark = pytest.mark.routes("direct")


def test_it_splits_as_the_vectors_do():
    program = """
    const { shardOf, split } = require("./pooling");
    const { shards, pooling } = require("../../protos/vectors.json");
    console.log(JSON.stringify([
      shards.cases.map(({ key }) => shards.shard_counts.map((n) => shardOf(BigInt(key), n))),
      pooling.cases.map((each) => split({ ...each, keys: each.keys.map(BigInt) }, 3)),
    ], (name, value) => (name === "positions" ? undefined : typeof value === "bigint" ? `${value}` : value)));
    """  # noqa: E501
    owners, shares = json.loads(run("node", "-e", program, cwd=EXAMPLE).stdout)
    assert owners == [case["shards"] for case in VECTORS["shards"]["cases"]]
    for case, own in zip(POOLING["cases"], shares, strict=True):
        assert [share | {"sums": 0} for share in case["shares"]] == [s | {"sums": 0} for s in own]


def test_it_gives_the_bytes_of_the_vectors_and_of_the_python_client(server, new_table):
    modes = {
        vectors_table(new_table, mode != "fast").name: mode for mode in ("fast", "deterministic")
    }
    random = np.random.default_rng(0)
    keys, offsets = random.integers(-50, 50, 400), [0, 0, 1, 30, 400]
    weights = random.normal(size=400).astype(np.float32)
    tables = [
        new_table(5, dtype, deterministic=deterministic, padding_key=-3)
        for dtype in ("float32", "float16", "bfloat16")
        for deterministic in (False, True)
    ]
    for table in tables:
        table.set(np.arange(-40, 50), random.normal(size=(90, 5)) * 10.0 ** np.arange(-6, 4, 2))
    with node_ranker(server.address) as ask:
        for case in POOLING["cases"]:
            pooled = ask(dict.fromkeys(modes, case))
            assert {modes[name]: each["rows"] for name, each in pooled.items()} == {
                mode: case[mode] for mode in modes.values()
            }
        for mode, given in (("mean", None), ("sum", weights.tolist())):
            batch = {"keys": keys.tolist(), "offsets": offsets, "weights": given}
            pooled = ask({table.name: batch | {"mean": mode == "mean"} for table in tables})
            for table in tables:
                expected = table.pool(keys, offsets, mode, given, True)
                assert pooled[table.name]["rows"] == expected.tolist(), table
        nothing = {"keys": [], "offsets": [0, 0]}
        assert ask(dict.fromkeys(modes, nothing)) == {
            name: {"rows": [[0, 0]], "version": 0} for name in modes
        }


def test_a_result_that_comes_in_several_responses_and_never_by_the_gateway(server, new_table):
    def gateway_lookups():
        scrape, methods = Scrape(server), ("Lookup", "LookupStream")
        return [scrape.total("requests_total", shard="gateway", method=each) for each in methods]

    table, keys = new_table(2048, deterministic=True), np.arange(1_800)
    table.set(keys, np.repeat(keys[:, None], 2048, 1))
    before = gateway_lookups()
    with node_ranker(server.address) as ask:
        pooled = ask({table.name: {"keys": keys.tolist(), "offsets": [0, 1_000, 1_800]}})
    assert pooled[table.name]["rows"] == [[sum(part)] * 2048 for part in np.split(keys, [1_000])]
    assert gateway_lookups() == before


def test_no_answer_mixes_two_publishes(server, client, new_table):
    names, keys = [new_table(1).name for _ in range(2)], list(range(30))

    def publish_all():
        versions = {0: 0}
        for value in range(1, 9):
            for name in names:
                client.create_table(f"{name}-staged", 1).set(keys, [[value]] * len(keys))
            staged = {name: f"{name}-staged" for name in names}
            versions[client.publish(names[0], staged, keep=0)] = value
            if value % 3 == 0:
                wait_until(lambda: max(versions.items()) in seen, "the ranker has seen it")
        return versions

    batch, seen = {"keys": keys, "offsets": [0, len(keys)], "mean": True}, set()
    with node_ranker(server.address) as ask, ThreadPoolExecutor(1) as pool:
        ask(dict.fromkeys(names, batch))
        publishing, is_done = pool.submit(publish_all), False
        while not is_done:
            is_done = publishing.done()
            first, second = ask(dict.fromkeys(names, batch)).values()
            assert first == second
            seen.add((first["version"], first["rows"][0][0]))
    assert seen <= set(publishing.result().items()) and len(seen) > 2
    assert first["rows"] == [[8]]


@pytest.mark.parametrize(
    ("batch", "words"),
    [({"keys": [1], "offsets": [0, 2]}, "offsets must rise"), ({"keys": [2**60]}, "in a string")],
)
def test_bad_requests_are_refused(server, new_table, batch, words):
    with pytest.raises(RuntimeError, match=words), node_ranker(server.address) as ask:
        ask({new_table().name: batch})
