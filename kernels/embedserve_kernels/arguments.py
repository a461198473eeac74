"""Checking the public operators' arguments, and putting them in the form that backends take."""

import math
import numbers
from collections.abc import Sequence
from types import TracebackType

import torch
from torch import Tensor

from embedserve_kernels.dispatch import shortcuts

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
DTYPES = (*FLOATS, torch.int32)
INDEX_DTYPES = (torch.int32, torch.int64)


def is_on_cpu(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_cpu


def address_of(tensor: Tensor) -> int:
    """0 if it has no memory. A view of freed storage would give its offset as `data_ptr()`."""
    is_freed = tensor.storage_offset() and not tensor.untyped_storage().nbytes()
    return 0 if is_freed else tensor.data_ptr()


def check_tensors(**tensors: Tensor) -> None:
    """All must be dense, on the device of the first, and outside autograd."""
    device = None
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch tensor, got {type(tensor).__name__}")
        if tensor.layout != torch.strided:
            raise TypeError(f"{name} must be dense, got layout {tensor.layout}")
        if not address_of(tensor) and tensor.numel() and not tensor.is_meta:
            raise TypeError(
                f"{name} has no memory of its own, as a wrapper such as a DTensor has none: "
                "pass the plain tensor that holds its elements"
            )
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            first = next(iter(tensors))
            raise ValueError(f"{name} is on {tensor.device}, but {first} is on {device}")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires grad, and this operator has no backward: "
                "call it under torch.no_grad(), or detach the tensor"
            )


def check_dtype(name: str, tensor: Tensor, allowed: Sequence[torch.dtype]) -> None:
    if tensor.dtype not in allowed:
        choices = " or ".join(map(str, dict.fromkeys(allowed)))
        raise TypeError(f"{name} must be {choices}, got {tensor.dtype}")


def check_operands(target: Tensor, indices: Tensor, values: Tensor, *, arithmetic: bool) -> None:
    """The types of an update. Arithmetic on a float target also takes float32 values."""
    check_tensors(target=target, indices=indices, values=values)
    check_dtype("target", target, DTYPES)
    check_dtype("indices", indices, INDEX_DTYPES)
    widens = arithmetic and target.dtype in FLOATS
    check_dtype("values", values, (target.dtype, torch.float32) if widens else (target.dtype,))


def check_rank(name: str, tensor: Tensor, rank: int) -> None:
    if tensor.ndim != rank:
        raise ValueError(f"{name} must be {rank}-D, got shape {tuple(tensor.shape)}")


def check_shape(name: str, tensor: Tensor, expected: Sequence[int]) -> None:
    if tensor.shape != tuple(expected):
        raise ValueError(f"{name} must have shape {tuple(expected)}, got {tuple(tensor.shape)}")


def check_range(indices: Tensor, size: int, base: int = 0, name: str = "indices") -> None:
    if is_on_cpu(indices) and shortcuts().are_within(plain(indices), base, base + size):
        return
    wide = indices.long()
    for place in ((wide < base) | (wide >= base + size)).nonzero()[:1].tolist():
        index = int(wide[tuple(place)])
        raise IndexError(f"{name}{place} is {index}, outside [{base}, {base + size})")


def check_per_index(
    name: str, tensor: Tensor, allowed: Sequence[torch.dtype], indices: Tensor
) -> None:
    """`tensor` must hold one number for each of `indices`."""
    check_tensors(indices=indices, **{name: tensor})
    check_dtype(name, tensor, allowed)
    check_shape(name, tensor, indices.shape)


def check_alpha(alpha: object, dtype: torch.dtype) -> None:
    if not isinstance(alpha, (int, float, numbers.Real)):
        raise TypeError(f"alpha must be a real number, got {type(alpha).__name__}")
    if dtype == torch.int32 and not (-(2**31) <= float(alpha) < 2**31 and alpha % 1 == 0):
        raise ValueError(f"alpha must be a 32-bit integer for an int32 target, got {alpha}")


def split_at(name: str, tensor: Tensor, dim: int) -> tuple[int, int, int]:
    """The sizes of `tensor` seen as (before, `dim`, after)."""
    shape = tensor.shape
    if not isinstance(dim, (int, numbers.Integral)):
        raise TypeError(f"dim must be an integer, got {type(dim).__name__}")
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"{name} has no dimension {dim}: its shape is {tuple(shape)}")
    dim %= len(shape)
    return math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])


def resized(tensor: Tensor, dim: int, size: int) -> list[int]:
    """The shape of `tensor` with `size` at `dim`."""
    shape = list(tensor.shape)
    shape[dim] = size
    return shape


def viewed(tensor: Tensor, *shape: int) -> Tensor:
    """`tensor.view(shape)`, without its microseconds where nothing would change."""
    return tensor if tensor.shape == shape else tensor.view(shape)


def plain(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy, whose memory holds its elements in order.

    Kernels read that memory. In a view such as `z.conj().imag`, torch has only noted the sign.
    """
    dense = tensor.contiguous()
    return dense.resolve_neg() if dense.is_neg() else dense


def as_int64(tensor: Tensor) -> Tensor:
    """`tensor.long()`, without its microseconds where nothing would change."""
    return tensor if tensor.dtype is torch.int64 else tensor.long()


def output(
    out: Tensor | None, source: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None
) -> Tensor:
    """`out` once checked, or a new tensor like `source`, but for any `dtype`."""
    if out is None:
        return source.new_empty(shape, dtype=dtype)
    check_tensors(input=source, out=out)
    check_dtype("out", out, (dtype or source.dtype,))
    check_shape("out", out, shape)
    return out


class Writing:
    """Gives a written tensor and its inputs as a backend needs them: `plain` and apart.

    Whatever is not is copied, and the written tensor copied back.
    """

    def __init__(self, written: Tensor, *inputs: Tensor) -> None:
        self._written, self._dense, self._inputs = written, plain(written), inputs
        if self._dense is not written and _overlaps_itself(written):
            raise ValueError(
                "cannot write to a tensor whose elements may share memory, such as an expanded "
                f"one: shape {tuple(written.shape)}, strides {written.stride()}"
            )

    def __enter__(self) -> list[Tensor]:
        start = self._dense.data_ptr()
        end = start + self._dense.nbytes
        tensors = [self._dense]
        for given in self._inputs:
            tensor = plain(given)
            overlaps = start - tensor.nbytes < tensor.data_ptr() < end
            tensors.append(tensor.clone() if overlaps else tensor)
        return tensors

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._dense is not self._written and error is None:
            with torch.inference_mode():  # it may be an inference tensor
                self._written.copy_(self._dense)
        # So that autograd notices if a tensor that it saved has been overwritten.
        torch.autograd.graph.increment_version(self._written)


def _overlaps_itself(tensor: Tensor) -> bool:
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += (size - 1) * stride
    return False
