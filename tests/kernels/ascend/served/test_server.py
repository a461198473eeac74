"""A whole server, Ray and storage included, whose shards run the interpreted kernels."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from embedserve import Normal, ResourceExhausted, Unavailable
from embedserve.cluster.local import LocalServer
from embedserve.cluster.ray_session import private_ray
from tests.deploy.tools import DEPLOY
from tests.support.checks import Scrape
from tests.support.model import ModelTable

from .serve import COMMAND


def test_the_server_starts_where_importing_torch_fails(environment, server):
    command = [sys.executable, "-c", "import torch"]
    assert b"libhccl.so" in subprocess.run(command, env=environment, capture_output=True).stderr


def test_each_shard_has_an_npu_of_its_own(server, client):
    assert [shard.device for shard in client.status().shards] == ["npu", "npu"]
    while len(npus := re.findall(r"opened NPU (\S+)", server.log)) < 2:
        time.sleep(0.1)
    assert len(set(npus)) == 2
    assert set(npus) <= {"0", "1", "2"}


def test_the_npu_dashboard_shows_series_that_each_shard_has(server):
    while (scrape := Scrape(server)).total("shard_up") < 2:
        time.sleep(0.1)
    for panel in json.loads((DEPLOY / "grafana/npu.json").read_text())["panels"]:
        (target,) = panel["targets"]
        assert target["legendFormat"] == "{{shard}}"
        for name in re.findall(r"(\w+){", target["expr"]):
            samples = scrape.samples(name.removeprefix("embedserve_"))
            assert [sample.labels for sample in samples] == [{"shard": "0"}, {"shard": "1"}]


def test_more_shards_than_npus_are_refused():
    with pytest.raises(Unavailable, match="4 shards need an NPU each"):
        LocalServer("--shards", "4", "--in-memory", command=COMMAND)


def test_a_node_that_declares_npus_gets_the_shards_and_says_what_it_lacks(monkeypatch):
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    with private_ray(2, {"NPU": 2}):
        import ray

        with pytest.raises(Unavailable) as failure:
            LocalServer("--in-memory", "--ray-address", ray.get_runtime_context().gcs_address)
    assert "device: npu (the Ray cluster has 2 NPU(s))" in str(failure.value)
    assert "CANN: ASCEND_HOME_PATH is not set" in str(failure.value)


def test_a_full_device_refuses_new_rows_and_keeps_the_old(new_table):
    table, ones = new_table(16_384), np.ones((2, 16_384), np.float32)
    table.add([1, 2], ones)
    digest, fresh = table.digest(), np.arange(10, 5000)
    with pytest.raises(ResourceExhausted, match="npu memory is full"):
        table.add_elements(fresh, np.zeros_like(fresh), np.ones(len(fresh), np.float32))
    assert table.digest() == digest
    table.add([1, 2], ones)
    assert (table.get([1, 2]) == 2).all()


def test_a_killed_shard_replays_its_log_onto_the_device(client, new_table):
    initializer, random = Normal(seed=3), np.random.default_rng(0)
    table = new_table(20, "bfloat16", initializer=initializer, deterministic=True)
    model, matrix = ModelTable(20, "bfloat16", initializer), np.eye(20, 3, dtype=np.float32)
    table.set_projection("head", matrix)

    def push():
        keys, values = random.integers(0, 30, 50), random.normal(size=(50, 20)).astype(np.float32)
        table.add(keys, values, alpha=0.3)
        model.add(keys, values, alpha=0.3)

    push()
    os.kill(client.status().shards[1].pid, signal.SIGKILL)
    push()
    assert table.digest() == model.digest()
    keys = np.arange(35)
    assert table.get(keys, projection="head").tobytes() == model.get(keys)[:, :3].tobytes()
