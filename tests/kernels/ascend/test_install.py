"""The docs, the image, the `npu` extra and `doctor` name one set of versions, which resolves."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

from embedserve.engine.device.npu_stack import OLDEST_CANN, OLDEST_TRITON_ASCEND

from .machines import CANN_RECORD, machine

ROOT = Path(__file__).parents[3]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRA = PROJECT["optional-dependencies"]["npu"]
(TORCH_NPU,) = re.findall(r"torch-npu==(\S+)", " ".join(EXTRA))
TORCH = TORCH_NPU.partition(".post")[0]
# Neither Triton-Ascend 3.2.2 nor torch's CPU builds are on PyPI. These pins are from its setup.py.
TRITON_ASCEND_PINS = ["attrs==24.2.0", "numpy==1.26.4", "scipy==1.13.1", "psutil==6.0.0"]
COMPILED = {"numpy", "pyarrow", "ml-dtypes", "numba", "llvmlite"}


def pip(*arguments):
    command = [sys.executable, "-m", "pip", "install", "-q", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def resolve(*arguments):
    """The packages that pip would add or replace here."""
    report = json.loads(pip("--dry-run", "--report", "-", *arguments))
    return {
        each["metadata"]["name"].replace("_", "-"): each["metadata"] for each in report["install"]
    }


def test_every_place_names_the_same_versions(tmp_path):
    image, docs = ((ROOT / name).read_text() for name in ("deploy/Dockerfile", "docs/ascend.md"))
    assert f"cann:{OLDEST_CANN}-950-" in image
    assert f"| CANN | {OLDEST_CANN}" in docs
    assert TORCH_NPU in docs
    for text in (image[image.index("AS npu") :], docs):
        assert re.findall(r"torch==([\d.]+)", text) == [TORCH]
        assert re.findall(r"triton-ascend==([\d.]+) .*\[npu]", text) == [OLDEST_TRITON_ASCEND]
    packages = {"torch": TORCH, "torch-npu": TORCH_NPU, "triton-ascend": OLDEST_TRITON_ASCEND}
    assert not machine(tmp_path, {CANN_RECORD: f"version={OLDEST_CANN}"}, packages).missing()


def test_the_install_resolves_and_its_compiled_packages_load(tmp_path):
    (needed,) = resolve("--no-deps", f"torch-npu=={TORCH_NPU}")["torch-npu"]["requires_dist"]
    (ours,) = (each for each in PROJECT["dependencies"] if each.startswith("torch"))
    assert all(f"{TORCH}+cpu" in Requirement(each).specifier for each in (needed, ours))

    rest = [each for each in PROJECT["dependencies"] + EXTRA if not each.startswith("torch")]
    (ray,) = set(re.findall(r"ray==\S+", (ROOT / "deploy/Dockerfile").read_text()))
    chosen = resolve(*rest, ray, *TRITON_ASCEND_PINS)
    # pyarrow does not declare which NumPy it needs, so only an import can tell.
    pins = [f"{name}=={chosen[name]['version']}" for name in chosen.keys() & COMPILED]
    pip("--no-deps", "--no-compile", "--target", tmp_path, *pins)
    code = "import ml_dtypes, numba, numpy, pyarrow; print(numpy.__version__)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    loaded = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert loaded.strip() == "1.26.4"
