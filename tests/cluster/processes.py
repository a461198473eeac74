"""Finds the parts of a server's private Ray."""

from pathlib import Path

import psutil


def child_named(serve, name):
    (child,) = [p for p in psutil.Process(serve.pid).children(recursive=True) if p.name() == name]
    return child


def ray_home(serve):
    return Path(child_named(serve, "raylet").environ()["HOME"])
