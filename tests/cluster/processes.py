"""Finds the parts of a server's private Ray."""

from pathlib import Path

import psutil


def child_named(serve, name):
    (child,) = [p for p in psutil.Process(serve.pid).children(recursive=True) if p.name() == name]
    return child


def ray_home(serve):
    return Path(child_named(serve, "raylet").environ()["HOME"])


def agent_ports(node):
    """For `ray start`. A raylet gives agents that choose their own ports only 15 s to start."""
    kinds = (
        "dashboard-agent-grpc",
        "dashboard-agent-listen",
        "runtime-env-agent",
        "metrics-export",
    )
    return [f"--{kind}-port={7_000 + 10 * node + at}" for at, kind in enumerate(kinds)]
