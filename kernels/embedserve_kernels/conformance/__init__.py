"""Checks that every backend must pass. They need no test framework, so they also run in the field.

for case in conformance.cases(quick=True):
    case.run(backend, device)  # raises ConformanceError
"""

from embedserve_kernels.conformance.catalog import Case, cases
from embedserve_kernels.conformance.trial import ConformanceError

__all__ = ["Case", "ConformanceError", "cases"]
