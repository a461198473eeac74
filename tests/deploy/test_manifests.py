"""Each file passes its own tool's checks, and agrees with the server's settings."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from tests.deploy.manifests import build, container, groups, image_config, variables
from tests.deploy.tools import DEPLOY, run

OVERLAYS = {"cpu": "cpu", "950pr": "npu"}


def client_ports(config):
    firsts = (config.first_shard_port, config.first_stream_port)
    shards = [first + shard for first in firsts for shard in range(config.shards)]
    return {config.listen.port, *shards}


def test_compose_gives_the_server_its_files_and_publishes_its_ports():
    command = ["-f", DEPLOY / "compose.yaml", "config", "--format", "json"]
    services = json.loads(run("docker-compose", *command).stdout)["services"]
    server = services["embedserve"]
    config = image_config(server["environment"])
    secrets = {Path(secret["target"]) for secret in server["secrets"]}
    assert secrets == {config.tls_cert, config.tls_key, config.tokens_file}
    assert config.data_dir.is_relative_to(server["volumes"][0]["target"])
    assert {int(port["published"]) for port in server["ports"]} == client_ports(config)
    for service in services.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert all(Path(v["source"]).exists() for v in service["volumes"] if v["type"] == "bind")


def test_the_unit_is_valid(tmp_path):
    unit = Path(shutil.copy(DEPLOY / "embedserve.service", tmp_path))
    unit.write_text(unit.read_text().replace("/opt/embedserve/bin/embedserve", sys.executable))
    # A misspelt setting is only a warning.
    assert unit.name not in run("systemd-analyze", "verify", unit).stderr


def test_kubernetes_objects_fit_their_schemas(tmp_path):
    """RayCluster's own schema is KubeRay's; its pods are checked in its place."""
    objects = [each for kind, each in build("cpu").items() if kind != "RayCluster"]
    objects += [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": overlay}, **group["template"]}
        for overlay in OVERLAYS
        for group in groups(overlay)
    ]
    file = tmp_path / "objects.yaml"
    file.write_text(yaml.safe_dump_all(objects))
    report = run("kubernetes-validate", "--strict", "-k", "1.32", file).stdout
    assert report.count("INFO") == len(objects), report


@pytest.mark.parametrize(("overlay", "device"), OVERLAYS.items())
def test_an_overlay_agrees_with_the_settings(overlay, device):
    head, workers = groups(overlay)
    config = image_config(variables(head), device)
    assert workers["replicas"] >= config.shards
    assert ("huawei.com/npu" in container(workers)["resources"]["limits"]) == (device == "npu")
    ports = {port["name"]: port["containerPort"] for port in container(head)["ports"]}
    assert ports == {"grpc": config.listen.port, "metrics": config.metrics_listen.port}
    for pod in map(container, (head, workers)):
        assert pod["image"].endswith(f":{device}")
        mounts = {mount["name"]: Path(mount["mountPath"]) for mount in pod["volumeMounts"]}
        assert (mounts["data"], mounts["secrets"]) == (
            config.data_dir.parent,
            config.tls_key.parent,
        )


def test_the_network_policy_opens_the_api_and_none_of_rays_ports():
    policy = build("cpu")["NetworkPolicy"]["spec"]
    config = image_config(variables(groups("cpu")[0]))
    opened = {
        number
        for rule in policy["ingress"]
        if rule["from"] != [{"podSelector": policy["podSelector"]}]
        for port in rule["ports"]
        for number in range(port["port"], port.get("endPort", port["port"]) + 1)
    }
    assert opened >= {*client_ports(config), config.metrics_listen.port}
    assert opened.isdisjoint({6379, 6380, 8265, *range(10_001, 20_000)})
