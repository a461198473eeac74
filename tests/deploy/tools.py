"""Runs the programs that .ci/run installs. A missing one is a skip, or in CI a failure."""

import os
import shutil
import subprocess
from pathlib import Path

from tests.support.system import require

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
TOOLS = ROOT / ".tools"


def find(name):
    path = shutil.which(name, path=os.pathsep.join([str(TOOLS / "bin"), *os.get_exec_path()]))
    require(path, f"{name}, which .ci/run installs")
    return path


def run(name, *arguments, **options):
    """The program must succeed."""
    done = subprocess.run([find(name), *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done
