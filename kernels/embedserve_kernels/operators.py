"""The public operators: each checks its arguments, then calls the backend of their device."""

import math
from typing import Literal, get_args

import torch
from torch import Tensor

from embedserve_kernels.arguments import (
    DTYPES,
    FLOATS,
    INDEX_DTYPES,
    Writing,
    check_alpha,
    check_dtype,
    check_operands,
    check_range,
    check_rank,
    check_shape,
    check_tensors,
    is_on_cpu,
    output,
    resized,
    split_at,
    viewed,
)
from embedserve_kernels.backend import Backend, Reduction
from embedserve_kernels.dispatch import backend_for, shortcuts


def index_add_(
    target: Tensor,
    indices: Tensor,
    values: Tensor,
    *,
    alpha: float = 1,
    dim: int = 0,
    deterministic: bool = False,
    unique: bool = False,
) -> Tensor:
    """`target[indices[i]] += alpha * values[i]` along `dim`. Returns `target`.

    A row's updates are summed in float32 and it is rounded once; `deterministic` sums them in
    batch order, which gives the same bytes on every backend. `unique` promises, unchecked, that no
    index repeats.
    """
    if is_on_cpu(target) and shortcuts().index_add_(target, indices, values, alpha, dim, unique):
        return target
    backend = _check_row_update(target, indices, values, dim, arithmetic=True)
    check_alpha(alpha, target.dtype)
    before, rows, after = split_at("target", target, dim)
    slabs = () if before == 1 else (before,)
    with Writing(target, indices, values) as (table, indices, values):
        table, values = (
            viewed(table, *slabs, rows, after),
            viewed(values, *slabs, indices.numel(), after),
        )
        backend.index_add_(
            table, indices, values, alpha=alpha, deterministic=deterministic, unique=unique
        )
    return target


def index_reduce_(
    target: Tensor,
    indices: Tensor,
    values: Tensor,
    reduce: Reduction,
    *,
    include_self: bool = True,
    deterministic: bool = False,
) -> Tensor:
    """Fold `values[i]` into `target[indices[i]]` by "mul", "min", "max" or "mean".

    With `include_self`, the row is one of the operands. Returns `target`.
    """
    backend = _check_row_update(target, indices, values, 0, arithmetic=True)
    if reduce not in get_args(Reduction):
        raise ValueError(f"reduce must be one of {get_args(Reduction)}, got {reduce!r}")
    if reduce == "mean" and target.dtype not in FLOATS:
        raise TypeError(f"a mean needs a float target, got {target.dtype}")
    with Writing(target, indices, values) as (table, indices, values):
        backend.index_reduce_(
            _as_rows(table),
            indices,
            _as_rows(values),
            reduce,
            include_self=bool(include_self),
            deterministic=deterministic,
        )
    return target


def scatter_rows_(
    target: Tensor, indices: Tensor, values: Tensor, *, unique: bool = False
) -> Tensor:
    """`target[indices[i]] = values[i]`; of equal indices the last wins. Returns `target`.

    `unique` promises, unchecked, that no index repeats.
    """
    backend = _check_row_update(target, indices, values, 0, arithmetic=False)
    with Writing(target, indices, values) as (table, indices, values):
        backend.scatter_rows_(_as_rows(table), indices, _as_rows(values), unique=unique)
    return target


def gather_rows(source: Tensor, indices: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`source[indices]`, for indices of any shape."""
    backend = _check_read(source, indices)
    _, rows, width = split_at("source", source, 0)
    check_range(indices, rows)
    out, count = output(out, source, indices.shape + source.shape[1:]), indices.numel()
    with Writing(out, source, indices) as (found, source, indices):
        backend.gather_rows(_as_rows(source), viewed(indices, count), viewed(found, count, width))
    return out


def scatter_elements_(
    target: Tensor,
    indices: Tensor,
    values: Tensor,
    *,
    reduce: Literal["add"] | None = None,
    dim: int = 0,
    index_base: int = 0,
    deterministic: bool = False,
) -> Tensor:
    """`target[indices[i] - index_base] = values[i]`, or `+=` with `reduce="add"`.

    Of equal indices, the last overwrite wins. With more dimensions, an index replaces its own
    coordinate along `dim`, as in `Tensor.scatter_`. Returns `target`.
    """
    if reduce not in (None, "add"):
        raise ValueError(f"reduce must be None or 'add', got {reduce!r}")
    if index_base not in (0, 1):
        raise ValueError(f"index_base must be 0 or 1, got {index_base!r}")
    check_operands(target, indices, values, arithmetic=reduce == "add")
    backend, base = backend_for(target.device), int(index_base)
    before, rows, after = _check_element_indices("target", target, indices, dim, base)
    check_shape("values", values, indices.shape)
    if before * after != 1:
        slabs = torch.arange(before, device=target.device)[:, None, None]
        lines = indices.reshape(before, indices.shape[dim], after) - base + slabs * rows
        indices, base = lines * after + torch.arange(after, device=target.device), 0
    with Writing(target, indices, values) as tensors:
        flat = [viewed(tensor, tensor.numel()) for tensor in tensors]
        if reduce == "add":
            backend.add_elements_(*flat, index_base=base, deterministic=deterministic)
        else:
            backend.scatter_elements_(*flat, index_base=base)
    return target


def gather_elements(
    source: Tensor, indices: Tensor, *, dim: int = 0, out: Tensor | None = None
) -> Tensor:
    """`torch.gather(source, dim, indices)`, where the two shapes differ only along `dim`."""
    backend = _check_read(source, indices)
    before, rows, after = _check_element_indices("source", source, indices, dim, 0)
    out, shape = output(out, source, indices.shape), (before, indices.shape[dim], after)
    with Writing(out, source, indices) as (found, source, indices):
        source = source.view(before, rows, after)
        backend.gather_elements(source, indices.view(shape), found.view(shape))
    return out


def masked_scatter_(target: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Copy the first elements of `source`, in order, to where `mask` is true. Returns `target`."""
    check_tensors(target=target, mask=mask, source=source)
    backend = backend_for(target.device)
    check_dtype("target", target, DTYPES)
    check_dtype("mask", mask, (torch.bool,))
    check_dtype("source", source, (target.dtype,))
    try:
        mask = mask.expand(target.shape)
    except RuntimeError:
        shapes = f"{tuple(mask.shape)} does not broadcast to {tuple(target.shape)}"
        raise ValueError(f"a mask of shape {shapes}") from None
    if (chosen := int(mask.count_nonzero())) > source.numel():
        raise ValueError(f"mask chooses {chosen} elements, but source has {source.numel()}")
    with Writing(target, mask, source) as tensors:
        backend.masked_scatter_(*(tensor.view(-1) for tensor in tensors))
    return target


def scatter_nd_add_(
    target: Tensor,
    indices: Tensor,
    values: Tensor,
    *,
    alpha: float = 1,
    deterministic: bool = False,
) -> Tensor:
    """`target[tuple(indices[i])] += alpha * values[i]`, summed as in `index_add_`.

    The last dimension of `indices` holds the leading coordinates. Returns `target`.
    """
    check_operands(target, indices, values, arithmetic=True)
    backend = backend_for(target.device)
    check_alpha(alpha, target.dtype)
    if not indices.ndim or not 1 <= indices.shape[-1] <= target.ndim:
        raise ValueError(
            f"the last dimension of indices must hold 1 to {target.ndim} coordinates, "
            f"got shape {tuple(indices.shape)}"
        )
    leading, trailing = target.shape[: indices.shape[-1]], target.shape[indices.shape[-1] :]
    check_shape("values", values, indices.shape[:-1] + trailing)
    rows = indices.new_zeros(indices.shape[:-1], dtype=torch.int64)
    for axis, size in enumerate(leading):
        check_range(indices[..., axis], size, name=f"coordinate {axis} of indices")
        rows.mul_(size).add_(indices[..., axis])
    width = math.prod(trailing)
    with Writing(target, values) as (table, values):
        table, values = table.view(math.prod(leading), width), values.view(rows.numel(), width)
        backend.index_add_(table, rows.view(-1), values, alpha=alpha, deterministic=deterministic)
    return target


def gather_matmul_scatter(
    a: Tensor,
    b: Tensor,
    indices: Tensor,
    *,
    out: Tensor | None = None,
    unique: bool = False,
    check_indices: bool = True,
) -> Tensor:
    """`out[indices] = a[indices] @ b`, summed in float32, with no intermediate matrix.

    The other rows are zero, or stay as they are in a given `out`. `unique` promises that no index
    repeats, and `check_indices=False` that all are in range. With both, an NPU gets one launch and
    is not waited for.
    """
    if out is not None and is_on_cpu(a) and shortcuts().multiply_rows(a, b, indices, out, unique):
        return out
    check_tensors(a=a, b=b, indices=indices)
    backend = backend_for(a.device)
    check_dtype("a", a, FLOATS)
    check_dtype("b", b, (a.dtype,))
    check_dtype("indices", indices, INDEX_DTYPES)
    check_rank("a", a, 2)
    check_rank("b", b, 2)
    check_rank("indices", indices, 1)
    (rows, depth), width = a.shape, b.shape[1]
    check_shape("b", b, (depth, width))
    if check_indices:
        check_range(indices, rows)
    zero, out = out is None, output(out, a, (rows, width))
    with Writing(out, a, b, indices) as (product, a, b, indices):
        backend.gather_matmul_scatter(a, b, indices, product, unique=unique, zero=zero)
    return out


def _check_row_update(
    target: Tensor, indices: Tensor, values: Tensor, dim: int, *, arithmetic: bool
) -> Backend:
    check_operands(target, indices, values, arithmetic=arithmetic)
    backend = backend_for(target.device)
    _, rows, _ = split_at("target", target, dim)
    check_rank("indices", indices, 1)
    check_shape("values", values, resized(target, dim, indices.numel()))
    check_range(indices, rows)
    return backend


def _check_read(source: Tensor, indices: Tensor) -> Backend:
    check_tensors(source=source, indices=indices)
    check_dtype("source", source, DTYPES)
    check_dtype("indices", indices, INDEX_DTYPES)
    return backend_for(source.device)


def _check_element_indices(
    name: str, tensor: Tensor, indices: Tensor, dim: int, base: int
) -> tuple[int, int, int]:
    """Gives the sizes of `tensor` as (before, `dim`, after)."""
    sizes = split_at(name, tensor, dim)
    check_rank("indices", indices, tensor.ndim)
    check_shape("indices", indices, resized(tensor, dim, indices.shape[dim]))
    check_range(indices, sizes[1], base)
    return sizes


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.view(len(tensor), math.prod(tensor.shape[1:]))
