from collections import defaultdict

import prometheus_client
from hypothesis import given
from hypothesis import strategies as st

from embedserve.core.histogram import SECONDS_BUCKETS, Histogram
from embedserve.server.metrics.families import Families

seconds = st.sampled_from(SECONDS_BUCKETS) | st.floats(0, 100)


def samples(families):
    (family,) = families
    return [sample[:3] for sample in family.samples if not sample.name.endswith("_created")]


@given(st.lists(st.tuples(seconds, st.sampled_from("ab"))))
def test_they_export_what_prometheus_clients_own_would(observations):
    own, families = defaultdict(Histogram), Families("0")
    stock = prometheus_client.Histogram(
        "embedserve_t", "", ["shard", "method"], buckets=SECONDS_BUCKETS, registry=None
    )
    for value, method in observations:
        own[(method,)].observe(value)
        stock.labels("0", method).observe(value)
    families.histograms("t", "", ["method"], own)
    assert samples(families) == samples(stock.collect())
