"""Reads what deploy/ would give a container."""

import re
from functools import cache

import yaml

from embedserve.server.config import load_config
from tests.deploy.tools import DEPLOY, run

SETTINGS = DEPLOY / "embedserve.toml"


def image_environment(device="cpu"):
    last_stage = (DEPLOY / "Dockerfile").read_text().split("\nFROM ")[-1]
    return dict(re.findall(r"^ENV (\w+)=(.*)", last_stage.replace("${DEVICE}", device), re.M))


def image_config(variables, device="cpu"):
    return load_config({}, SETTINGS, image_environment(device) | variables)


@cache
def objects_of(overlay):
    built = run("kustomize", "build", DEPLOY / "kubernetes" / overlay).stdout
    return list(yaml.safe_load_all(built))


def build(overlay):
    """The overlay's objects by kind."""
    return {each["kind"]: each for each in objects_of(overlay)}


def follower():
    """As a group of Ray's, it has the pods' `template`."""
    return build("followers")["StatefulSet"]["spec"]


def groups(overlay):
    """Ray's head group and its worker group."""
    cluster = build(overlay)["RayCluster"]["spec"]
    return cluster["headGroupSpec"], *cluster["workerGroupSpecs"]


def container(group):
    return group["template"]["spec"]["containers"][0]


def variables(group):
    return {each["name"]: each["value"] for each in container(group)["env"]}
