"""Counts what a piece of code asks of the device: our kernels, and torch's own operators."""

import contextlib
from dataclasses import dataclass, field
from unittest import mock

from torch.utils._python_dispatch import TorchDispatchMode

from . import interpreter

_ALLOCATIONS = {"empty", "new_empty", "empty_like", "empty_strided"}
# The host needs their results, so it waits for the device.
_WAITING = {"nonzero", "_local_scalar_dense", "equal"}


@dataclass
class Work:
    launches: list = field(default_factory=list)  # names, in order
    kernels: list = field(default_factory=list)  # the Traffic of those that are ours
    waits: int = 0


class _TorchOperators(TorchDispatchMode):
    def __init__(self, work):
        super().__init__()
        self._work = work

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or the first operator imports all of torch.compile

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        name = operator.overloadpacket.__name__
        if not operator.is_view and name not in _ALLOCATIONS:
            self._work.launches.append(f"torch.{name}")
            self._work.waits += name in _WAITING
        return operator(*arguments, **keywords or {})


@contextlib.contextmanager
def counted():
    """Yields the Work, which fills as the block runs."""
    work = Work()

    def note(traffic):
        work.launches.append(traffic.kernel)
        work.kernels.append(traffic)

    with (
        mock.patch.object(interpreter, "recent_launches", mock.Mock(append=note)),
        _TorchOperators(work),
    ):
        yield work
