"""One check's tools: seeded inputs, calls to a backend on its device, and comparisons."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from embedserve_kernels.backend import Backend
from embedserve_kernels.reference import ReferenceBackend, as_bits

Pattern = Literal["unique", "repeated", "runs", "empty"]

FLOAT32_ROUNDOFF = 2.0**-24


class ConformanceError(Exception):
    """A backend gave a wrong result."""


@dataclass
class Trial:
    name: str
    backend: Backend
    device: torch.device
    random: np.random.Generator

    def numbers(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Floats of both signs between 0.5 and 1.5 in size, or integers large enough to wrap."""
        if not dtype.is_floating_point:
            return self.bits(dtype, *shape)
        sizes = self.random.uniform(0.5, 1.5, shape)
        return torch.from_numpy(sizes * self.random.choice([-1, 1], shape)).to(dtype)

    def bits(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Any bit pattern: NaNs with payloads, infinities and subnormals among them."""
        integers = torch.from_numpy(self.random.integers(-(2**31), 2**31, shape))
        return integers.to(torch.int16 if dtype.itemsize == 2 else torch.int32).view(dtype)

    def indices(self, dtype: torch.dtype, pattern: Pattern, rows: int, count: int) -> Tensor:
        """Indices that reach the first and last of `rows`, which must exceed `count`."""
        picks = self.random.permutation(np.arange(1, rows - 1))[:count]
        if pattern == "repeated":
            picks = picks[self.random.integers(0, self.random.integers(1, count // 2, count))]
        elif pattern == "runs":
            picks[: count // 2] = np.arange(count // 2) + 1
            picks[-3:] = (3, 4, 5)
        picks[[count // 2, count // 2 + 1]] = (rows - 1, 0)
        return torch.from_numpy(picks[: 0 if pattern == "empty" else count]).to(dtype)

    def call(self, operator: str, *arguments: Any, **options: Any) -> tuple[Tensor, Any]:
        """Run an operator on copies. Gives the tensor that it writes, and what it returned."""
        copies = self.on_device(*arguments)
        returned = getattr(self.backend, operator)(*copies, **options)
        written = _written_position(operator)
        for position, (given, copy) in enumerate(zip(arguments, copies, strict=True)):
            if isinstance(given, Tensor) and position != written:
                intact = np.array_equal(_bytes(given), _bytes(copy.cpu()))
                self.require(intact, f"{operator} changed its argument {position}")
        return copies[written].cpu(), returned

    def on_device(self, *arguments: Any) -> list[Any]:
        return [x.to(self.device, copy=True) if isinstance(x, Tensor) else x for x in arguments]

    def expect_reference(self, operator: str, *arguments: Any, **options: Any) -> None:
        got, _ = self.call(operator, *arguments, **options)
        self.expect_bits(got, reference(operator, *arguments, **options))

    def expect_bits(self, got: Tensor, expected: Tensor) -> None:
        self._expect_all(as_bits(got) == as_bits(expected), got, expected, "bit for bit")

    def expect_near(self, got: Tensor, exact: Tensor, error: Tensor) -> None:
        """`got` must be what rounding once gives for some number within `error` of `exact`."""
        low, high = ((exact.double() + sign * error).float().to(got.dtype) for sign in (-1, 1))
        self._expect_all((low <= got) & (got <= high), got, exact, "within float32 rounding")

    def require(self, holds: bool, complaint: str) -> None:
        if not holds:
            raise ConformanceError(f"{self.name} on backend {self.backend.name}: {complaint}")

    def _expect_all(self, right: Tensor, got: Tensor, expected: Tensor, how: str) -> None:
        if wrong := (~right).nonzero().tolist():
            first = tuple(wrong[0])
            self.require(
                False,
                f"{len(wrong)} of {right.numel()} elements are wrong; at {list(first)} got "
                f"{got[first].item()!r}, expected {expected[first].item()!r} {how}",
            )


def reference(operator: str, *arguments: Any, **options: Any) -> Tensor:
    """The tensor that the reference writes, leaving `arguments` as they are."""
    copies = [x.clone() if isinstance(x, Tensor) else x for x in arguments]
    getattr(ReferenceBackend(), operator)(*copies, **options)
    written: Tensor = copies[_written_position(operator)]
    return written


def _written_position(operator: str) -> int:
    return {"gather_rows": 2, "gather_elements": 2, "gather_matmul_scatter": 3}.get(operator, 0)


def _bytes(tensor: Tensor) -> Any:
    return (as_bits(tensor) if tensor.is_floating_point() else tensor).numpy()
