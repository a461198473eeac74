import importlib.util

import pytest

from embedserve_kernels.ascend.chips import ASCEND_950PR_9579

if importlib.util.find_spec("ascendnpuir"):
    from . import interpreter

    interpreter.install()


@pytest.fixture
def backend():
    from embedserve_kernels.ascend import AscendBackend

    return AscendBackend(ASCEND_950PR_9579, device="cpu")
