"""Without the toolchain these tests skip and say why. Under CI=true, any skip is a failure."""

import importlib.util
import os
from pathlib import Path

import pytest

HERE = Path(__file__).parent
HAVE_TOOLCHAIN = all(importlib.util.find_spec(name) for name in ("triton", "ascendnpuir"))
NO_TOOLCHAIN = (
    "THE 950PR KERNELS WERE NOT CHECKED: triton-ascend and ascendnpu-ir are not installed. "
    "`make test-ascend` installs them on Linux with Python 3.11."
)


class NeedsToolchain(pytest.Module):
    def collect(self):
        pytest.skip(NO_TOOLCHAIN, allow_module_level=True)


def pytest_pycollect_makemodule(module_path, parent):
    if HAVE_TOOLCHAIN or module_path.parent == HERE:
        return None
    return NeedsToolchain.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_a_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_a_skip_in_ci((yield))


def pytest_sessionfinish(session, exitstatus):
    if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and not HAVE_TOOLCHAIN:
        session.exitstatus = pytest.ExitCode.OK


def _fail_a_skip_in_ci(report):
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"nothing may be skipped under CI=true. {report.longrepr[-1]}"
    return report
