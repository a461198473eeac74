import os
import subprocess
import sys
from pathlib import Path

import pytest

WITHOUT_TOOLCHAIN = (
    "import sys, pytest; sys.modules['ascendnpuir'] = None; sys.exit(pytest.main(sys.argv[1:]))"
)


@pytest.mark.parametrize(("ci", "succeeds"), [("", True), ("true", False)])
def test_a_missing_toolchain_is_a_loud_skip_and_in_ci_a_failure(ci, succeeds):
    tests = Path(__file__).parent / "compiled"
    command = [sys.executable, "-c", WITHOUT_TOOLCHAIN, "-p", "no:cacheprovider", tests]
    done = subprocess.run(command, env=os.environ | {"CI": ci}, capture_output=True, text=True)
    assert "THE 950PR KERNELS WERE NOT CHECKED" in done.stdout
    assert (done.returncode == 0) == succeeds
