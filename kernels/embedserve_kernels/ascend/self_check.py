"""The check that a process makes of the kernels, on its own device, before it trusts them."""

import torch

from .. import conformance
from ..backend import Backend
from ..reference import ReferenceBackend
from .samples import LIBRARY_ONLY, server_calls


def self_check(backend: Backend, device: torch.device) -> None:
    """Raise `ConformanceError` unless a server's kernels equal the reference. This warms them."""
    for call in server_calls():
        expected = call.run(ReferenceBackend(), torch.device("cpu"))
        for got, wanted in zip(call.run(backend, device), expected, strict=True):
            if not torch.equal(got.cpu(), wanted):
                raise conformance.ConformanceError(f"{call} differs from the reference on {device}")
    # These have inexact values, and they chain add and project with no wait in between: a kernel
    # on this chip is reported to be able to read stale bytes where the one before it wrote.
    for case in conformance.cases(quick=True):
        if case.operator not in LIBRARY_ONLY:
            case.run(backend, device)
