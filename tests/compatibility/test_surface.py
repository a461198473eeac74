"""Every released name, signature, flag, RPC, field and metric is still there."""

import asyncio
import json

import pytest

from tests.compatibility.calls import make_every_call
from tests.compatibility.surface import FACTS
from tests.support.checks import Scrape

# One fact of each area, to show that the release's were really gathered.
KNOWN = {
    "python": ("embedserve.Table.get(missing): default", "'initial'"),
    "command line": ("embedserve serve --in-memory", [True, None, "None"]),
    "protos": ("embedserve.v1.Operation.OPERATION_SET", 2),
}


@pytest.fixture(scope="module")
def released_facts(run_released):
    return json.loads(run_released("-m", "tests.compatibility.surface"))


def changed(released, today):
    """The released value and today's, of each fact that differs."""
    return {
        name: (was, today.get(name)) for name, was in released.items() if today.get(name) != was
    }


@pytest.mark.parametrize("area", FACTS)
def test_what_was_released_is_kept(released_facts, area):
    assert KNOWN[area] in released_facts[area].items()
    assert changed(released_facts[area], dict(FACTS[area]())) == {}


def metric_facts(server):
    """Many series appear only with the first call of their kind."""
    asyncio.run(make_every_call(server.address, "blocking", "gateway"))
    for family in Scrape(server).families:
        yield family.name, family.type
        for sample in family.samples:
            yield sample.name, family.type
            yield from ((f"{sample.name} by {label}", True) for label in sample.labels)


def test_metrics_keep_their_names_types_and_labels(released_server, todays_server):
    released = dict(metric_facts(released_server))
    assert released["embedserve_rows_pushed_total by table"]
    assert changed(released, dict(metric_facts(todays_server))) == {}
