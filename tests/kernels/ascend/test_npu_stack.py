import pytest

from embedserve.table.npu_stack import Machine

GOOD = {"torch": "2.9.0+cpu", "torch-npu": "2.9.0.post2", "triton-ascend": "3.2.1"}
CANN = "usr/local/Ascend/cann"
CANN_RECORD = f"{CANN}/aarch64-linux/ascend_toolkit_install.info"
FILES = {
    "dev/davinci0": "",
    "dev/davinci1": "",
    "dev/davinci_manager": "",
    "usr/local/Ascend/driver/version.info": "Version=25.7.rc1\ncompatible_version=[V100]\n",
    f"{CANN}/set_env.sh": "",
    CANN_RECORD: "package_name=Ascend-cann-toolkit\ninnerversion=V100\nversion=9.0.0\n",
}


def machine(root, files=None, packages=None, sourced=True):
    for name, text in (FILES | (files or {})).items():
        if text is not None:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
    environment = {"ASCEND_HOME_PATH": str(root / CANN)} if sourced else {}
    return Machine(root, environment, (GOOD | (packages or {})).get)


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
