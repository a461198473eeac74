"""Each file passes its own tool's checks, and agrees with the server's settings."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from tests.deploy.manifests import (
    build,
    container,
    follower,
    groups,
    image_config,
    objects_of,
    variables,
)
from tests.deploy.tools import DEPLOY, run

OVERLAYS = {"cpu": "cpu", "950pr": "npu"}


def client_ports(config):
    firsts = (config.first_shard_port, config.first_stream_port)
    shards = [first + shard for first in firsts for shard in range(config.shards)]
    return {config.listen.port, *shards}


def compose_services(folder, *files):
    command = [word for file in files for word in ("-f", folder / file)]
    described = run("docker-compose", *command, "config", "--format", "json").stdout
    return json.loads(described)["services"]


def check_files_and_ports(server):
    config = image_config(server["environment"])
    secrets = {Path(secret["target"]) for secret in server["secrets"]}
    assert secrets == {config.tls_cert, config.tls_key, config.tokens_file}
    assert config.data_dir.is_relative_to(server["volumes"][0]["target"])
    assert {int(port["published"]) for port in server["ports"]} == client_ports(config)
    return config


def test_compose_gives_the_server_its_files_and_publishes_its_ports():
    services = compose_services(DEPLOY, "compose.yaml")
    check_files_and_ports(services["embedserve"])
    for service in services.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert all(Path(v["source"]).exists() for v in service["volumes"] if v["type"] == "bind")


def test_compose_adds_a_follower_with_ports_and_data_of_its_own(tmp_path):
    files = [shutil.copy(DEPLOY / f"compose{part}.yaml", tmp_path) for part in ("", ".follower")]
    run(DEPLOY / "make-secrets", tmp_path / "secrets")
    services = compose_services(tmp_path, *files)
    both = services["embedserve"], services["follower"]
    primary, config = map(check_files_and_ports, both)
    assert client_ports(primary).isdisjoint(client_ports(config))
    assert len({volume["source"] for each in both for volume in each["volumes"]}) == 2
    assert config.follow == ("embedserve", primary.listen.port)
    assert config.follow_tls_ca == primary.tls_cert
    tokens = (tmp_path / "secrets/tokens").read_text().split()
    assert f"read:{config.follow_token.get_secret_value()}" in tokens


def test_the_unit_is_valid(tmp_path):
    unit = Path(shutil.copy(DEPLOY / "embedserve.service", tmp_path))
    unit.write_text(unit.read_text().replace("/opt/embedserve/bin/embedserve", sys.executable))
    # A misspelt setting is only a warning.
    assert unit.name not in run("systemd-analyze", "verify", unit).stderr


def test_kubernetes_objects_fit_their_schemas(tmp_path):
    """RayCluster's own schema is KubeRay's; its pods are checked in its place."""
    objects = [each for kind, each in build("cpu").items() if kind != "RayCluster"]
    objects += objects_of("followers")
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


def ports_of(rules):
    return {
        number
        for rule in rules
        for port in rule["ports"]
        for number in range(port["port"], port.get("endPort", port["port"]) + 1)
    }


def test_followers_agree_with_the_settings_and_can_reach_their_primary():
    pod, labels = container(follower()), follower()["template"]["metadata"]["labels"]
    config, primary = (image_config(variables(each)) for each in (follower(), groups("cpu")[0]))
    service = build("cpu")["Service"]["metadata"]
    assert config.follow == ("{name}.{namespace}.svc".format(**service), primary.listen.port)
    ports = {port["name"]: port["containerPort"] for port in pod["ports"]}
    assert ports == {"grpc": config.listen.port, "metrics": config.metrics_listen.port}
    mounts = {mount["name"]: Path(mount["mountPath"]) for mount in pod["volumeMounts"]}
    assert mounts["data"] == config.data_dir.parent
    assert mounts["secrets"] == config.tls_key.parent == config.follow_tls_ca.parent
    for each in objects_of("followers"):
        selector = each["spec"].get("selector") or each["spec"]["podSelector"]
        assert selector.get("matchLabels", selector).items() <= labels.items()

    own, theirs = (build(overlay)["NetworkPolicy"]["spec"] for overlay in ("followers", "cpu"))
    outward, inward = own["egress"][0], theirs["ingress"][1]
    assert outward["to"] == [{"podSelector": theirs["podSelector"]}]
    assert inward["from"][0]["podSelector"]["matchLabels"].items() <= labels.items()
    assert ports_of([outward]) & ports_of([inward]) >= client_ports(primary)


@pytest.mark.parametrize("overlay", ["cpu", "followers"])
def test_the_network_policy_opens_the_api_and_none_of_rays_ports(overlay):
    policy = build(overlay)["NetworkPolicy"]["spec"]
    config = image_config(variables(groups(overlay)[0] if overlay == "cpu" else follower()))
    own_pods = [{"podSelector": policy["podSelector"]}]
    opened = ports_of(rule for rule in policy["ingress"] if rule["from"] != own_pods)
    assert opened >= {*client_ports(config), config.metrics_listen.port}
    assert opened.isdisjoint({6379, 6380, 8265, *range(10_001, 20_000)})
