"""The public pooled lookup."""

from typing import Literal, cast

import torch
from torch import Tensor

from embedserve_kernels.arguments import (
    FLOATS,
    INDEX_DTYPES,
    Writing,
    as_int64,
    check_dtype,
    check_per_index,
    check_range,
    check_rank,
    check_tensors,
    is_on_cpu,
    output,
)
from embedserve_kernels.dispatch import backend_for, shortcuts


def pool_rows(
    source: Tensor,
    indices: Tensor,
    offsets: Tensor,
    *,
    mode: Literal["sum", "mean"] = "sum",
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """The float32 sum or mean of each bag of `source[indices]`, as `embedding_bag` gives it.

    Bag b starts at `offsets[b]`; with `include_last_offset`, a last entry is `len(indices)`. An
    empty bag gives zeros. A sum runs in bag order, and has the same bytes on every backend.
    """
    if out is None and mode == "sum" and is_on_cpu(source):
        found = shortcuts().pool_rows(source, indices, offsets, weights, include_last_offset)
        if found is not None:
            return cast(Tensor, found)
    check_tensors(source=source, indices=indices, offsets=offsets)
    backend = backend_for(source.device)
    check_dtype("source", source, FLOATS)
    check_rank("source", source, 2)
    for name, tensor in (("indices", indices), ("offsets", offsets)):
        check_dtype(name, tensor, INDEX_DTYPES)
        check_rank(name, tensor, 1)
    if mode not in ("sum", "mean"):
        raise ValueError(f"mode must be 'sum' or 'mean', got {mode!r}")
    if weights is not None:
        if mode == "mean":
            raise ValueError("weights need mode='sum': for a weighted mean, normalize them first")
        check_per_index("weights", weights, (torch.float32,), indices)
    check_range(indices, source.shape[0])
    bounds = _bounds(offsets, indices.numel(), include_last_offset)
    out = output(out, source, (bounds.numel() - 1, source.shape[1]), torch.float32)
    optional = () if weights is None else (weights,)
    with Writing(out, source, indices, bounds, *optional) as (sums, source, indices, bounds, *rest):
        backend.pool_rows(source, indices, bounds, sums, weights=rest[0] if rest else None)
        if mode == "mean":
            with torch.inference_mode():  # `out` may be an inference tensor
                sums /= bounds.diff().clamp_(min=1)[:, None]
    return out


def _bounds(offsets: Tensor, count: int, include_last_offset: bool) -> Tensor:
    """Where each bag starts and the last one ends, as int64."""
    _check_offsets(offsets, count, include_last_offset)
    bounds = as_int64(offsets)
    return bounds if include_last_offset else torch.cat((bounds, bounds.new_full((1,), count)))


def _check_offsets(offsets: Tensor, count: int, include_last_offset: bool) -> None:
    starts = offsets.numpy(force=True)
    if not len(starts) and (count or include_last_offset):
        raise ValueError("offsets must start with 0, but is empty")
    if len(starts):
        if starts[0] != 0:
            raise ValueError(f"offsets must start with 0, got {starts[0]}")
        if (falls := starts[1:] < starts[:-1]).any():
            at = falls.argmax() + 1
            raise ValueError(f"offsets[{at}] is {starts[at]}, less than {starts[at - 1]} before it")
        if starts[-1] > count or (include_last_offset and starts[-1] != count):
            limit = "exactly" if include_last_offset else "at most"
            raise ValueError(
                f"the last offset must be {limit} the number of indices, {count}, got {starts[-1]}"
            )
