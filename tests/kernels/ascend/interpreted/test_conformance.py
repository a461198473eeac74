"""The suite that the CPU backend passes, on the same kernels and launchers that a chip runs."""

import pytest

from embedserve_kernels import conformance


@pytest.mark.parametrize("case", conformance.cases(extended=True), ids=lambda case: case.name)
def test_conformance(backend, case):
    case.run(backend, backend.device)
