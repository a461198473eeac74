"""One optimizer step for each row named, taken by the one core that owns the row.

The summed gradient never leaves the chip. The optimizer is an argument, not a constant, for the
reason that `index_reduce` gives.
"""

import math
from typing import get_args

import triton.language as tl
from torch import Tensor

from ..backend import Optimizer, Rule
from ..rounding import mix_seed
from .chips import Chip
from .groups import group, is_tail, load_keys, load_order, my_groups
from .language import INDEX_BLOCK, element, extent, load_row, row_of, store_row, widen, with_row
from .launch import as_int32, device_function, tile_kernel
from .rounding import next_stream, round_by_draws
from .tiles import plan_steps

_CODES = {name: code for code, name in enumerate(get_args(Optimizer))}
ADAGRAD = tl.constexpr(_CODES["adagrad"])
ROWWISE_ADAGRAD = tl.constexpr(_CODES["rowwise_adagrad"])
ADAM = tl.constexpr(_CODES["adam"])
LANES = tl.constexpr(8)  # the least vector that fills a transfer block


@device_function
def bias_correction(steps: tl.tensor, log_beta: tl.tensor) -> tl.tensor:
    """`1 - beta ** steps`. Near zero the difference would lose its digits, so a series gives it."""
    x = tl.zeros((LANES,), tl.float32) - steps * log_beta
    series = x * (1 - x * (1 / 2 - x * (1 / 6 - x * (1 / 24 - x * (1 / 120)))))
    return tl.max(tl.where(x < 0.125, series, 1 - tl.exp(-x)), 0)


@device_function
def accumulate(place: tl.tensor, amount: tl.tensor) -> tl.tensor:
    """Add to one float32, and give its new value.

    It moves as a vector: a scalar store goes through a cache whose lines other cores' rows share.
    """
    total = tl.sum(load_row(place, 1, LANES), 0) + amount
    store_row(place, 1, tl.zeros((LANES,), tl.float32) + total)
    return total


@device_function
def decayed(gradient: tl.tensor, row: tl.tensor, weight_decay: tl.tensor) -> tl.tensor:
    if weight_decay != 0:
        gradient += row * weight_decay
    return gradient


@device_function
def sum_gradients(
    start: tl.tensor,
    width: tl.tensor,
    order: tl.tensor,
    search_steps: tl.tensor,
    sources: tl.tensor,
    has_sources: tl.tensor,
    scales: tl.tensor,
    has_scales: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """One group's gradients, in batch order. Its sources and scales lie apart, so come singly."""
    total = tl.zeros((COLUMNS,), tl.float32)
    for first in range(begin, end, ROWS):
        rows = extent(first, end, ROWS)
        places = load_order(order, first, rows, search_steps, ROWS)
        terms = tl.zeros((ROWS, COLUMNS), tl.float32)
        for i in range(rows):
            source, scale = element(places, i), 1.0
            if has_scales != 0:
                scale = tl.load(scales + source)
            if has_sources != 0:
                source = tl.load(sources + source)
            terms = with_row(terms, i, load_row(start + source * width, columns, COLUMNS) * scale)
        for i in range(rows):
            total += row_of(terms, i)
    return total


@tile_kernel
def step_groups(
    target: tl.tensor,
    state: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    search_steps: tl.int64,
    gradients: tl.tensor,
    sources: tl.tensor,
    has_sources: tl.int32,
    scales: tl.tensor,
    has_scales: tl.int32,
    draw_keys: tl.tensor,
    has_draw_keys: tl.int32,
    is_stochastic: tl.int32,
    mixed_seed: tl.int32,
    kind: tl.int32,
    lr: tl.tensor,
    weight_decay: tl.tensor,
    eps: tl.tensor,
    gain1: tl.tensor,
    gain2: tl.tensor,
    log_beta1: tl.tensor,
    log_beta2: tl.tensor,
    count: tl.int64,
    width: tl.int64,
    state_width: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A gain is one minus its beta.

    Row-wise Adagrad needs the whole gradient before it can move any column, so a row wider than a
    tile is swept twice: once to measure, once to move.
    """
    DTYPE: tl.constexpr = target.dtype.element_ty
    IS_HALF: tl.constexpr = target.dtype.element_ty != tl.float32
    begin, end = my_groups(keys, count, search_steps, tl.num_programs(0))
    tiles = (width + COLUMNS - 1) // COLUMNS
    measuring = tl.where(kind == ROWWISE_ADAGRAD, tiles - 1, 0)
    head = begin
    for start in range(begin, end, INDEX_BLOCK):
        rows = extent(start, end, INDEX_BLOCK)
        block, following = load_keys(keys, start, rows, count, INDEX_BLOCK)
        for i in range(rows):
            if is_tail(block, following, i, rows):
                key, tail = element(block, i), start + i + 1
                kept = state + key * state_width
                rate, correction, squares = lr, 1.0, 0.0
                if kind == ADAM:
                    steps = accumulate(kept + 2 * width, 1.0)
                    rate = lr / bias_correction(steps, log_beta1)
                    correction = bias_correction(steps, log_beta2)
                stream = mixed_seed
                if IS_HALF:  # noqa: SIM102 (decided at compile time)
                    if is_stochastic != 0:
                        draw_key = key
                        if has_draw_keys != 0:
                            first_update = head
                            if search_steps > 0:
                                first_update = tl.load(order + head)
                            draw_key = tl.load(draw_keys + first_update)
                        stream = next_stream(kept + state_width - 1, mixed_seed, draw_key, LANES)
                # The last tile to be measured is the first to be moved, while it is on the chip.
                for turn in range(measuring + tiles):
                    column = turn % tiles * COLUMNS
                    columns = extent(column, width, COLUMNS)
                    place = target + key * width + column
                    row = widen(load_row(place, columns, COLUMNS))
                    total = sum_gradients(
                        gradients + column,
                        width,
                        order,
                        search_steps,
                        sources,
                        has_sources,
                        scales,
                        has_scales,
                        head,
                        tail,
                        columns,
                        ROWS,
                        COLUMNS,
                    )
                    gradient = decayed(total, row, weight_decay)
                    if (kind == ROWWISE_ADAGRAD) & (turn <= measuring):
                        squares += tl.sum(gradient * gradient, 0)
                        if turn == measuring:
                            rate = lr / (tl.sqrt(accumulate(kept, squares / width)) + eps)
                    if turn >= measuring:
                        if kind == ADAGRAD:
                            gradient = adagrad(gradient, kept + column, columns, eps)
                        if kind == ADAM:
                            first = average(kept + column, columns, gradient, gain1)
                            second = average(
                                kept + width + column, columns, gradient * gradient, gain2
                            )
                            gradient = first / (tl.sqrt(second / correction) + eps)
                        moved = row - gradient * rate
                        if IS_HALF:  # noqa: SIM102
                            if is_stochastic != 0:
                                moved = round_by_draws(moved, stream, column, DTYPE)
                        store_row(place, columns, moved)
                head = tail


@device_function
def adagrad(gradient: tl.tensor, kept: tl.tensor, columns: tl.tensor, eps: tl.tensor) -> tl.tensor:
    squares = load_row(kept, columns, gradient.shape[0]) + gradient * gradient
    store_row(kept, columns, squares)
    return gradient / (tl.sqrt(squares) + eps)


@device_function
def average(kept: tl.tensor, columns: tl.tensor, sample: tl.tensor, gain: tl.tensor) -> tl.tensor:
    """Move a running average towards `sample`, and give its new value."""
    moment = load_row(kept, columns, sample.shape[0])
    moment += (sample - moment) * gain
    store_row(kept, columns, moment)
    return moment


def apply_gradients_(
    chip: Chip,
    target: Tensor,
    state: Tensor | None,
    indices: Tensor,
    gradients: Tensor,
    rule: Rule,
    *,
    sources: Tensor | None,
    scales: Tensor | None,
    unique: bool,
    keys: Tensor | None,
) -> None:
    count, width = len(indices), target.shape[1]
    plan = plan_steps(chip, count, width)
    groups, gradients = group(indices, unique=unique), gradients.float()
    betas = (rule.beta1, rule.beta2)
    # What is absent is never touched, but the kernel needs a pointer of its type.
    step_groups.launch(
        plan.cores,
        target,
        gradients if state is None else state,
        *groups,
        gradients,
        groups.keys if sources is None else sources,
        int(sources is not None),
        gradients if scales is None else scales,
        int(scales is not None),
        groups.keys if keys is None else keys,
        int(keys is not None),
        int(rule.rounding == "stochastic"),
        as_int32(mix_seed(int(rule.seed))),
        _CODES[rule.kind],
        *map(float, (rule.lr, rule.weight_decay, rule.eps)),
        *(1.0 - beta for beta in betas),
        *(math.log(beta or math.ulp(0)) for beta in betas),
        count,
        width,
        rule.state_width(width),
        ROWS=plan.rows,
        COLUMNS=plan.columns,
    )
