import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from embedserve import FailedPrecondition
from embedserve.cluster.devices import choose_here, choose_in_cluster
from embedserve.engine.device.npu_stack import Machine
from embedserve_kernels.ascend.chips import Chip, detect_chip

from .machines import CANN_RECORD, machine


def test_a_complete_stack_is_reported_with_its_versions(tmp_path):
    complete = machine(tmp_path)
    assert not complete.missing()
    assert [str(finding) for finding in complete.findings()] == [
        "driver: 25.7.rc1, 2 NPU(s)",
        "CANN: 9.0.0",
        "torch: 2.9.0+cpu",
        "torch_npu: 2.9.0.post2",
        "triton-ascend: 3.2.1",
    ]


@pytest.mark.parametrize(
    ("fault", "part", "advice"),
    [
        ({"files": {"dev/davinci0": None, "dev/davinci1": None}}, "driver", "container"),
        ({"sourced": False}, "CANN", "cann/set_env.sh`"),
        ({"files": {CANN_RECORD: None}}, "CANN", "install CANN 9.0.0"),
        ({"files": {CANN_RECORD: "version=8.3.RC1\n"}}, "CANN", "install CANN 9.0.0"),
        ({"packages": {"torch": "2.9.0+cu128"}}, "torch", "CPU build"),
        ({"packages": {"torch-npu": None}}, "torch_npu", "embedserve[npu]"),
        ({"packages": {"torch": "2.10.0"}}, "torch_npu", "torch-npu==2.10.0.*"),
        ({"packages": {"triton-ascend": None}}, "triton-ascend", "3.2.1"),
        ({"packages": {"triton-ascend": "3.2.0"}}, "triton-ascend", "3.2.1"),
    ],
)
def test_each_fault_is_named_with_its_fix(tmp_path, fault, part, advice):
    (problem,) = [finding for finding in machine(tmp_path, **fault).findings() if finding.fix]
    assert problem.part == part
    assert advice in problem.fix


def test_an_ordinary_machine_lacks_everything_but_torch(tmp_path):
    ordinary = Machine(tmp_path, {}, {"torch": "2.13.0+cpu"}.get)
    assert ordinary.npu_count() == 0
    assert [finding.part for finding in ordinary.findings() if not finding.fix] == ["torch"]
    assert ordinary.missing().startswith("driver: not installed (install the Ascend driver")


def test_auto_takes_a_working_npu_and_keeps_tritons_cache(tmp_path):
    with mock.patch.dict(os.environ):
        os.environ.pop("TRITON_HOME", None)
        assert choose_here("auto", machine(tmp_path))[:3] == ("npu", "this machine has 2 NPU(s)", 2)
        assert os.environ["TRITON_HOME"] == str(Path.home())
    assert choose_here("cpu", machine(tmp_path)).name == "cpu"


@pytest.mark.parametrize("wanted", ["auto", "npu"])
def test_an_npu_that_cannot_be_used_is_an_error_and_not_a_fallback(tmp_path, wanted):
    with pytest.raises(FailedPrecondition, match=r"triton-ascend: 3\.2\.0 \(install"):
        choose_here(wanted, machine(tmp_path, packages={"triton-ascend": "3.2.0"}))


def test_without_an_npu_auto_says_why_and_npu_says_what_is_missing(tmp_path):
    ordinary = Machine(tmp_path, {})
    assert choose_here("auto", ordinary)[:2] == ("cpu", "this machine has no NPU")
    with pytest.raises(FailedPrecondition, match=r"driver: not installed.*CANN: "):
        choose_here("npu", ordinary)
    assert choose_in_cluster("auto", 0).name == "cpu"
    with pytest.raises(FailedPrecondition, match="no node"):
        choose_in_cluster("npu", 0)


def test_the_chip_is_what_the_driver_reports_and_must_be_a_950(monkeypatch):
    chip = SimpleNamespace(name="Ascend950PR_9589", cube_core_num=32, vector_core_num=64)
    npu = SimpleNamespace(current_device=lambda: 3, get_device_properties={3: chip}.get)
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(npu=npu))
    assert detect_chip() == Chip("Ascend950PR_9589", cube_cores=32, vector_cores=64)
    chip.name = "Ascend910B4"
    with pytest.raises(RuntimeError, match="this NPU is Ascend910B4"):
        detect_chip()
