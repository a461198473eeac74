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

from .machines import CANN, CANN_RECORD, OPS_RECORD, TRITON_CORE, machine


def test_a_complete_stack_is_reported_with_its_versions(tmp_path):
    complete = machine(tmp_path)
    assert not complete.missing()
    assert [str(finding) for finding in complete.findings()] == [
        "driver: 25.7.rc1, 2 NPU(s)",
        "CANN: 9.1.0",
        "torch: 2.7.1+cpu",
        "torch_npu: 2.7.1.post8",
        "triton-ascend: 3.2.2",
        "CANN ops: 9.1.0",
        f"NPU compiler: {tmp_path}/bin/bisheng",
        f"C++ compiler: {tmp_path}/bin/g++",
    ]


def test_the_all_in_one_package_is_a_complete_cann(tmp_path):
    record = {f"{CANN}/x86_64-linux/ascend_all_cann_install.info": "version=9.1.0\n"}
    assert not machine(tmp_path, {CANN_RECORD: None, OPS_RECORD: None} | record).missing()


@pytest.mark.parametrize(
    ("cann", "torch_npu"),
    [("9.1.0", "2.10.0.post4"), ("9.1.1", "2.7.1.post10"), ("9.2.0", "2.13.0"), ("10.0", "2.20.0")],
)
def test_other_versions_that_go_together_are_accepted(tmp_path, cann, torch_npu):
    packages = {"torch": torch_npu.partition(".post")[0], "torch-npu": torch_npu}
    assert not machine(tmp_path, {CANN_RECORD: f"version={cann}"}, packages).missing()


@pytest.mark.parametrize(("visible", "count"), [("1", 1), ("1,0", 2), ("0,1,2", 2), ("", 0)])
def test_only_visible_npus_are_counted(tmp_path, visible, count):
    limited = machine(tmp_path, variables={"ASCEND_RT_VISIBLE_DEVICES": visible})
    with mock.patch.dict(os.environ):
        assert choose_here("auto", limited).npu_count == count


@pytest.mark.parametrize(
    ("fault", "part", "advice"),
    [
        ({"files": {"dev/davinci0": None, "dev/davinci1": None}}, "driver", "container"),
        ({"sourced": False}, "CANN", "cann/set_env.sh`"),
        ({"files": {CANN_RECORD: None}}, "CANN", "install CANN 9.1.0"),
        ({"files": {CANN_RECORD: "version=8.3.RC1\n"}}, "CANN", "install CANN 9.1.0"),
        ({"files": {CANN_RECORD: "version=9.0.0\n"}}, "CANN", "install CANN 9.1.0"),
        ({"variables": {"ASCEND_RT_VISIBLE_DEVICES": ""}}, "driver", "unset ASCEND_RT"),
        ({"files": {OPS_RECORD: None}}, "CANN ops", "for the 950"),
        ({"files": {OPS_RECORD: "package_name=Ascend-cann-910b-ops"}}, "CANN ops", "for the 950"),
        ({"files": {"bin/bisheng": None}}, "NPU compiler", "set_env.sh"),
        ({"files": {"bin/bishengir-compile": None}}, "NPU compiler", "ascendnpu-ir/bin/set_env.sh"),
        ({"files": {"bin/g++": None}}, "C++ compiler", "install g++"),
        ({"files": {"include/Python.h": None}}, "C++ compiler", "development package"),
        ({"files": {TRITON_CORE: "community"}}, "triton-ascend", "--force-reinstall"),
        ({"packages": {"torch-npu": "2.7.1"}}, "torch_npu", "torch-npu==2.7.1.post8"),
        ({"packages": {"torch-npu": "2.7.1.post4"}}, "torch_npu", "torch-npu==2.7.1.post8"),
        ({"packages": {"torch-npu": "2.7.1.post11"}}, "torch_npu", "post8, for CANN 9.1"),
        ({"files": {CANN_RECORD: "version=9.2.0\n"}}, "torch_npu", "post11, for CANN 9.2"),
        ({"packages": {"torch": "2.7.1+cu128"}}, "torch", "CPU build"),
        ({"packages": {"torch-npu": None}}, "torch_npu", "embedserve[npu]"),
        ({"packages": {"torch": "2.10.0"}}, "torch_npu", "torch-npu==2.10.0.post4"),
        ({"packages": {"triton-ascend": None}}, "triton-ascend", "3.2.2"),
        ({"packages": {"triton-ascend": "3.2.1"}}, "triton-ascend", "3.2.2"),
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


def test_auto_takes_a_working_npu_and_keeps_tritons_cache_and_canns_logs(tmp_path):
    with mock.patch.dict(os.environ):
        os.environ.pop("TRITON_HOME", None)
        os.environ.pop("ASCEND_PROCESS_LOG_PATH", None)
        assert choose_here("auto", machine(tmp_path))[:3] == ("npu", "this machine has 2 NPU(s)", 2)
        assert os.environ["TRITON_HOME"] == str(Path.home())
        assert os.environ["ASCEND_PROCESS_LOG_PATH"] == str(Path.home() / "ascend/log")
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
