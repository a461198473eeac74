from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Histogram

from embedserve.server.metrics.histograms import SECONDS_BUCKETS, Histograms

seconds = st.sampled_from(SECONDS_BUCKETS) | st.floats(0, 100)


def samples(registry):
    (family,) = registry.collect()
    return [sample[:3] for sample in family.samples if not sample.name.endswith("_created")]


@given(st.lists(st.tuples(seconds, st.sampled_from("ab"))))
def test_they_export_what_prometheus_clients_own_would(observations):
    ours, theirs = CollectorRegistry(), CollectorRegistry()
    own = Histograms(ours, "t", "", "0", ["method"], SECONDS_BUCKETS)
    stock = Histogram("t", "", ["shard", "method"], buckets=SECONDS_BUCKETS, registry=theirs)
    for value, method in observations:
        own.observe(value, method)
        stock.labels("0", method).observe(value)
    assert samples(ours) == samples(theirs)
