"""Small assertions and readers that many end-to-end tests share."""

import urllib.request
from contextlib import contextmanager

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import embedserve

DTYPES = ["float32", "float16", "bfloat16", "int32"]
FLOATS = DTYPES[:3]


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    as_bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(as_bits), expected.view(as_bits))


@contextmanager
def refused(status, message):
    with pytest.raises(embedserve.Error, match=message) as caught:
        yield caught
    assert caught.value.status.name == status


class Scrape:
    """One reading of /metrics."""

    def __init__(self, server):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{server.metrics_address}/metrics", timeout=30) as response:
            self.text = response.read().decode()
        self.families = list(text_string_to_metric_families(self.text))

    def samples(self, name, **labels):
        return [
            sample
            for family in self.families
            for sample in family.samples
            if sample.name == f"embedserve_{name}" and labels.items() <= sample.labels.items()
        ]

    def total(self, name, **labels):
        return sum(sample.value for sample in self.samples(name, **labels))
