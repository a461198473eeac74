"""`python light.py CODE` runs it with no more than what embedserve-client installs."""

import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]


def requirements(folder):
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    return [Requirement(text) for text in project["dependencies"]]


def closure(direct):
    """The names of these, and of all that they bring."""
    names, waiting = set(), list(direct)
    while waiting:
        each = waiting.pop()
        name = canonicalize_name(each.name)
        if name not in names and (not each.marker or each.marker.evaluate({"extra": ""})):
            names.add(name)
            waiting += map(Requirement, metadata.requires(name) or ())
    return names


def modules_of(names):
    files = [file for name in names for file in metadata.files(name)]
    return {file.parts[0].partition(".")[0] for file in files if file.suffix in (".py", ".so")}


class OnlyInstalled:
    def __init__(self):
        installed = modules_of(closure(requirements(ROOT / "deploy/client")))
        self._allowed = {"embedserve", "embedserve_kernels", *sys.stdlib_module_names, *installed}

    def find_spec(self, name, path, target=None):
        if path is None and name not in self._allowed and not name.startswith("_sysconfigdata"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


if __name__ == "__main__":
    sys.meta_path.insert(0, OnlyInstalled())
    exec(sys.argv[1])
