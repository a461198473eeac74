import json

import pytest
from typer.testing import CliRunner

from embedserve.cli import doctor
from embedserve.cli.app import app
from embedserve.engine.device.npu_stack import Machine
from embedserve_kernels.conformance import cases
from embedserve_kernels.reference import ReferenceBackend

from .machines import machine
from .simulated_npu import SimulatedNpu


class Faulty(ReferenceBackend):
    def scatter_elements_(self, target, indices, values, *, index_base=0):
        super().scatter_elements_(target, indices.flip(0), values.flip(0), index_base=index_base)

    def gather_elements(self, source, indices, out):
        raise RuntimeError("the compiler crashed")


@pytest.fixture
def run_doctor(monkeypatch):
    def run(on, open_npu, *flags):
        monkeypatch.setattr(doctor, "Machine", lambda: on)
        monkeypatch.setattr(doctor, "_open_npu", open_npu)
        return CliRunner().invoke(app, ["doctor", *flags], catch_exceptions=False)

    return run


def test_no_npu_is_no_failure(run_doctor, tmp_path):
    result = run_doctor(Machine(tmp_path, {}), None)
    assert result.exit_code == 0
    assert "This machine has no NPU" in result.stdout


def test_a_broken_stack_is_told_what_to_fix(run_doctor, tmp_path):
    result = run_doctor(machine(tmp_path, sourced=False), None)
    assert result.exit_code == 1
    assert "FIX CANN           ASCEND_HOME_PATH is not set" in result.stdout
    assert "fix: run `source " in result.stdout
    assert "kernels" not in result.stdout


def test_the_error_of_a_device_that_does_not_open_is_shown(run_doctor, tmp_path):
    def open_npu():
        raise ImportError("libhccl.so: cannot open shared object file")

    result = run_doctor(machine(tmp_path), open_npu)
    assert result.exit_code == 1
    assert "libhccl.so" in result.stdout


def test_a_working_npu_gets_the_whole_suite(run_doctor, tmp_path):
    result = run_doctor(machine(tmp_path), lambda: SimulatedNpu(ReferenceBackend()), "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["npus"], report["npu_usable"]) == (0, 2, True)
    count = len(cases(extended=True))
    passed = f"{count} of {count} conformance cases pass"
    assert report["findings"][-1] == {"part": "kernels", "found": passed, "fix": None}


def test_wrong_and_crashing_kernels_are_named(run_doctor, tmp_path):
    result = run_doctor(machine(tmp_path), lambda: SimulatedNpu(Faulty()))
    assert result.exit_code == 1
    assert "scatter_elements[float32" in result.stdout
    assert "the compiler crashed" in result.stdout
