"""The usual calls of four public operators, from their arguments straight to their kernels.

A kernel leaves the caches empty of Python, so the operators' layers of checks cost tens of
microseconds in every call. A shortcut asks only whether all is usual: plain float matrices, and
work for one thread. If not, it changes nothing and declines. The operator then takes its general
path, which alone says what is wrong.
"""

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from embedserve_kernels.arguments import address_of
from embedserve_kernels.backend import Rule
from embedserve_kernels.cpu.fold import ADD, fold_rows
from embedserve_kernels.cpu.formats import FLOAT32, FORMATS
from embedserve_kernels.cpu.gather_matmul_scatter import multiply, row_work
from embedserve_kernels.cpu.indices import all_ascend, all_within, indices_of
from embedserve_kernels.cpu.optimizers import settings_of, step_rows
from embedserve_kernels.cpu.plan import work_bytes
from embedserve_kernels.cpu.pool_rows import ABSENT, sum_bags
from embedserve_kernels.cpu.threads import count_parts

_FLOATS = {dtype: form for dtype, form in FORMATS.items() if form.is_float}
_INDEX_BYTES = {torch.int32: 4, torch.int64: 8}
_CPU = torch.device("cpu")
_USUAL_TYPES = (Tensor, torch.nn.Parameter)


def are_within(indices: Tensor, start: int, stop: int) -> bool:
    """Several times as fast as torch's reductions. `indices` is contiguous."""
    return all_within(indices_of(indices), start, stop)


def index_add_(
    target: Tensor, indices: Tensor, values: Tensor, alpha: float, dim: int, unique: bool
) -> bool:
    """False if it declines."""
    addresses = _addresses((target,), (indices, values))
    if not addresses or type(alpha) not in (int, float) or type(dim) is not int or dim:
        return False
    form, value_form = _FLOATS.get(target.dtype), _FLOATS.get(values.dtype)
    size, shape, listed = _INDEX_BYTES.get(indices.dtype), target.shape, indices.shape
    if not (form and size and (value_form is form or value_form is FLOAT32)):
        return False
    if len(shape) != 2 or len(listed) != 1 or values.shape != (listed[0], shape[1]):
        return False
    (rows, width), batch = shape, (addresses[1], size, listed[0])
    work = work_bytes(listed[0], width * form.size_bytes)
    if count_parts(work) > 1 or not all_within(batch, 0, rows):
        return False
    share, rule = (0, 1, not unique and form is not FLOAT32), (ADD, float(alpha), True)
    fold_rows(form, addresses[0], (1, rows, width), batch, share, value_form, addresses[2], rule)
    increment_version(target)
    return True


def multiply_rows(a: Tensor, b: Tensor, indices: Tensor, out: Tensor, unique: bool) -> bool:
    """`gather_matmul_scatter`. False if it declines."""
    addresses = _addresses((out,), (a, b, indices))
    if not addresses:
        return False
    dtype, shape, listed, product = a.dtype, a.shape, indices.shape, out.shape
    form, size = _FLOATS.get(dtype), _INDEX_BYTES.get(indices.dtype)
    if not (form and size and b.dtype is dtype and out.dtype is dtype):
        return False
    if len(shape) != 2 or len(product) != 2 or len(listed) != 1 or product[0] != shape[0]:
        return False
    (rows, depth), width, batch = shape, product[1], (addresses[3], size, listed[0])
    if b.shape != (depth, width) or count_parts(listed[0] * row_work(form, depth, width)) > 1:
        return False
    if not all_within(batch, 0, rows):
        return False
    tensors = (addresses[1], addresses[2], addresses[0])
    multiply(form, tensors, depth, width, batch, 0, 1, not unique)
    increment_version(out)
    return True


def pool_rows(
    source: Tensor,
    indices: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    include_last_offset: bool,
) -> Tensor | None:
    """The sums, or None if it declines."""
    optional = () if weights is None else (weights,)
    addresses = _addresses((), (source, indices, offsets, *optional))
    if not addresses or not (indices.dtype is offsets.dtype is torch.int64):
        return None
    form, shape = _FLOATS.get(source.dtype), source.shape
    listed, starts = indices.shape, offsets.shape
    if not form or len(shape) != 2 or len(listed) != 1 or len(starts) != 1:
        return None
    if weights is not None and (weights.dtype is not torch.float32 or weights.shape != listed):
        return None
    (rows, width), count = shape, listed[0]
    bag_count = starts[0] - 1 if include_last_offset else starts[0]
    if (
        count_parts(work_bytes(count + bag_count, width * form.size_bytes)) > 1
        or not all_ascend((addresses[2], 8, starts[0]), count if include_last_offset else 0, count)
        or not all_within((addresses[1], 8, count), 0, rows)
    ):
        return None
    if not include_last_offset:
        offsets = torch.cat((offsets, offsets.new_full((1,), count)))
    sums = torch.empty(bag_count, width, dtype=torch.float32, device=_CPU)
    bags = (offsets.data_ptr(), addresses[1], ABSENT if weights is None else addresses[3], count)
    sum_bags(form, addresses[0], width, bags, 0, bag_count, sums.data_ptr())
    return sums


def apply_gradients_(
    target: Tensor,
    state: Tensor,
    indices: Tensor,
    gradients: Tensor,
    rule: Rule,
    sources: Tensor | None,
    unique: bool,
) -> bool:
    """For a valid `rule` that has state and rounds to nearest. False if it declines."""
    optional = () if sources is None else (sources,)
    addresses = _addresses((target, state), (indices, gradients, *optional))
    if not addresses or not (state.dtype is gradients.dtype is torch.float32):
        return False
    form, size = _FLOATS.get(target.dtype), _INDEX_BYTES.get(indices.dtype)
    shape, listed, given = target.shape, indices.shape, gradients.shape
    if not (form and size) or len(shape) != 2 or len(listed) != 1 or given[1:] != shape[1:]:
        return False
    (rows, width), batch = shape, (addresses[2], size, listed[0])
    if sources is None:
        are_named = given[0] == listed[0]
    else:
        are_named = sources.dtype is torch.int64 and sources.shape == listed
        are_named = are_named and all_within((addresses[4], 8, listed[0]), 0, given[0])
    state_width = rule.state_width(width)
    work = work_bytes(listed[0], width * form.size_bytes + 4 * state_width)
    if not are_named or state.shape != (rows, state_width) or count_parts(work) > 1:
        return False
    if not all_within(batch, 0, rows):
        return False
    tables, share = (addresses[0], addresses[1], width, 4 * state_width), (0, 1, not unique)
    updates = (addresses[3], 4, ABSENT if sources is None else addresses[4], ABSENT)
    step_rows(form, tables, batch, share, updates, settings_of(rule), (False, ABSENT, 0))
    increment_version(target)
    increment_version(state)
    return True


def _addresses(written: tuple[Tensor, ...], read: tuple[Tensor, ...]) -> list[int] | None:
    """None unless all are plain CPU tensors with elements, and the `written` overlap no other."""
    addresses: list[int] = []
    spans: list[tuple[int, int]] = []
    try:
        for tensor in written + read:
            if (
                type(tensor) not in _USUAL_TYPES
                or not (tensor.is_cpu and tensor.is_contiguous())
                or tensor.is_neg()
                or (tensor.requires_grad and torch.is_grad_enabled())
            ):
                return None
            address, size_bytes = address_of(tensor), tensor.nbytes
            if not (address and size_bytes):
                return None
            for start, end in spans:
                if start - size_bytes < address < end:
                    return None
            if len(spans) < len(written):
                spans.append((address, address + size_bytes))
            addresses.append(address)
    except RuntimeError:  # a layout without strides
        return None
    return addresses
