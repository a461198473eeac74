"""The released embedserve, taken from this repository's history, to run beside today's."""

import io
import os
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

from embedserve.cluster.local import LocalServer

RELEASED_COMMIT = "d6939ac"
REPOSITORY = Path(__file__).parents[1]

_PACKAGES = {"embedserve": "embedserve", "embedserve_kernels": "kernels/embedserve_kernels"}
# Added to each extracted package. A process that has left no such file imported another copy.
_RECORD_IMPORT = "\nimport os as _os\nopen(f'{folder}/{package}.{{_os.getpid()}}', 'w').close()\n"


@dataclass(frozen=True)
class SourceTree:
    """A folder with `embedserve/` and `kernels/`, whose code runs in child processes."""

    folder: Path

    @property
    def python(self) -> list[str]:
        """The command for a Python that imports this tree's packages, and today's loadtests.

        It starts in the tree, since `python -m` and Ray's workers look in the working directory
        before PYTHONPATH.
        """
        path = os.pathsep.join(map(str, (self.folder, self.folder / "kernels", REPOSITORY)))
        return ["env", "-C", str(self.folder), f"PYTHONPATH={path}", sys.executable]

    def serve(self, *flags: str | Path) -> LocalServer:
        """Paths among the flags must be absolute."""
        return LocalServer(*flags, command=[*self.python, "-m", "embedserve", "serve"])


class Release(SourceTree):
    @classmethod
    def extract(cls, folder: Path) -> "Release":
        """Needs the repository's history, which a shallow clone lacks."""
        folder = folder.resolve()
        command = ["git", "archive", RELEASED_COMMIT, *_PACKAGES.values()]
        with tarfile.open(
            fileobj=io.BytesIO(subprocess.check_output(command, cwd=REPOSITORY))
        ) as tar:
            tar.extractall(folder, filter="data")
        (folder / "imports").mkdir()
        for package, path in _PACKAGES.items():
            with (folder / path / "__init__.py").open("a") as source:
                source.write(_RECORD_IMPORT.format(folder=folder / "imports", package=package))
        return cls(folder)

    def was_imported_by(self, pid: int, package: str = "embedserve") -> bool:
        return (self.folder / "imports" / f"{package}.{pid}").exists()


TODAY = SourceTree(REPOSITORY)
