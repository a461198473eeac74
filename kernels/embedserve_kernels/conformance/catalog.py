"""Every check, with the types and sizes it is run at."""

import dataclasses
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import torch

from embedserve_kernels.arguments import DTYPES, FLOATS
from embedserve_kernels.backend import Backend, Optimizer
from embedserve_kernels.conformance import checks, scoring, training
from embedserve_kernels.conformance.checks import Setting
from embedserve_kernels.conformance.trial import Pattern, Trial

_I32, _I64 = torch.int32, torch.int64

# Widths below, at and past vector and tile sizes, each with one index type and pattern: the whole
# product would be too slow for an interpreted backend. The first is the one that quick cases use.
_Layout = tuple[int, torch.dtype, Pattern]
_ROW_LAYOUTS: Sequence[_Layout] = (
    (43, _I64, "repeated"),
    (1, _I32, "repeated"),
    (3, _I64, "unique"),
    (64, _I32, "unique"),
    (301, _I32, "repeated"),
    (8, _I64, "empty"),
)
_ELEMENT_LAYOUTS: Sequence[_Layout] = (
    (1, _I64, "repeated"),
    (1, _I32, "runs"),
    (1, _I32, "unique"),
    (1, _I64, "empty"),
)
_PRODUCT_COLUMNS = {43: 19, 1: 70, 3: 1, 64: 64, 301: 133, 8: 8}


@dataclass(frozen=True)
class Case:
    """`operator` is the `Backend` method under test."""

    operator: str
    check: Callable[..., None]
    setting: Setting
    options: Mapping[str, Any]
    quick: bool

    @property
    def name(self) -> str:
        on = self.setting
        words = [on.dtype, on.index_dtype, f"width={on.width}", on.pattern]
        words += ["deterministic"] * on.deterministic
        words += [f"{key}={value}" for key, value in self.options.items()]
        return f"{self.check.__name__}[{','.join(map(str, words)).replace('torch.', '')}]"

    def run(self, backend: Backend, device: torch.device) -> None:
        """Raise `ConformanceError` unless `backend` is right. Inputs are the same on every run."""
        random = np.random.default_rng(zlib.crc32(self.name.encode()))
        self.check(Trial(self.name, backend, device, random), self.setting, **self.options)


def cases(*, quick: bool = False, extended: bool = False) -> list[Case]:
    """The whole suite, or the part for a start-up check: each operator once for each type.

    `extended` adds the cases of an `ExtendedBackend`.
    """
    groups = [_additions, _reductions, _copies, _products, _training] + [_extensions] * extended
    found = itertools.chain.from_iterable(group(dtype) for group in groups for dtype in DTYPES)
    return [case for case in found if case.quick or not quick]


def _cases(
    operator: str,
    check: Callable[..., None],
    dtype: torch.dtype,
    layouts: Sequence[_Layout],
    *,
    quick: bool = False,
    modes: Sequence[bool] = (False,),
    **options: Any,
) -> Iterator[Case]:
    """A case for each layout and mode. With `quick`, those of the first layout are quick."""
    for (number, (width, index_dtype, pattern)), mode in itertools.product(
        enumerate(layouts), modes
    ):
        setting = Setting(dtype, index_dtype, width, pattern, deterministic=mode)
        yield Case(operator, check, setting, options, quick and number == 0)


def _in_both_modes(
    operator: str,
    check: Callable[..., None],
    dtype: torch.dtype,
    layouts: Sequence[_Layout],
    **options: Any,
) -> Iterator[Case]:
    return _cases(operator, check, dtype, layouts, modes=(False, True), **options)


def _additions(dtype: torch.dtype) -> Iterator[Case]:
    rows = ("index_add_", checks.index_add, dtype)
    elements = ("add_elements_", checks.add_elements, dtype)
    yield from _in_both_modes(*rows, _ROW_LAYOUTS, quick=True)
    yield from _in_both_modes(*rows, _ROW_LAYOUTS[:3], before=3)
    yield from _in_both_modes(*elements, _ELEMENT_LAYOUTS[::3], quick=True, index_base=0)
    yield from _in_both_modes(*elements, _ELEMENT_LAYOUTS[1:3], index_base=1)
    if dtype.itemsize == 2:
        yield from _in_both_modes(*rows, _ROW_LAYOUTS[:3], float32_values=True)
        yield from _in_both_modes(
            *elements, _ELEMENT_LAYOUTS[:1], index_base=0, float32_values=True
        )
    hot_row = ("index_add_", checks.repeated_updates_all_count, dtype)
    yield from _in_both_modes(*hot_row, [(2, _I64, "repeated")], count=4096, value=1, total=4096)
    if dtype == torch.bfloat16:
        yield from _in_both_modes(*hot_row, _ROW_LAYOUTS[1:2], count=10_000, value=0.5, total=4992)
    if dtype.is_floating_point:
        yield from _in_both_modes(
            "index_add_", checks.overflow_is_reported, dtype, _ROW_LAYOUTS[:1]
        )
        counting = ("count_nonfinite_rows", checks.count_nonfinite_rows, dtype)
        yield from _cases(*counting, _ROW_LAYOUTS, quick=True)


def _reductions(dtype: torch.dtype) -> Iterator[Case]:
    rows = ("index_reduce_", checks.index_reduce, dtype)
    reductions = ["max", "min", "mul"] + ["mean"] * dtype.is_floating_point
    for number, reduce in enumerate(reductions):
        # Each type's quick case takes another reduction.
        quick = number == len(DTYPES) - 1 - DTYPES.index(dtype)
        layouts = [_ROW_LAYOUTS[0], _ROW_LAYOUTS[2 + number]]
        yield from _in_both_modes(*rows, layouts, quick=quick, reduce=reduce, include_self=True)
        layouts = [_ROW_LAYOUTS[4 if reduce == "mean" else 1], _ROW_LAYOUTS[2]]
        yield from _in_both_modes(*rows, layouts, reduce=reduce, include_self=False)
        if dtype.itemsize == 2:
            wider: dict[str, Any] = {"reduce": reduce, "include_self": True, "float32_values": True}
            yield from _in_both_modes(*rows, _ROW_LAYOUTS[:1], **wider)
        if dtype.is_floating_point and reduce in ("min", "max"):
            ties = ("index_reduce_", checks.ties_keep_the_earlier, dtype)
            yield from _cases(*ties, [(2, _I64, "repeated")], modes=(True,), reduce=reduce)


def _copies(dtype: torch.dtype) -> Iterator[Case]:
    yield from _cases("scatter_rows_", checks.scatter_rows, dtype, _ROW_LAYOUTS, quick=True)
    yield from _cases("scatter_rows_", checks.last_writer_wins, dtype, _ELEMENT_LAYOUTS[:1])
    yield from _cases("gather_rows", checks.gather_rows, dtype, _ROW_LAYOUTS, quick=True)
    for base in (0, 1):
        elements = ("scatter_elements_", checks.scatter_elements, dtype, _ELEMENT_LAYOUTS)
        yield from _cases(*elements, quick=base == 0, index_base=base)
    for length, share in ((203, 0.5), (9000, 0.9), (70, 0.0), (64, 1.0), (1, 1.0), (0, 0.5)):
        masked = ("masked_scatter_", checks.masked_scatter, dtype)
        yield from _cases(
            *masked, [(length, _I64, "unique")], quick=length == 203, true_share=share
        )
    gathering = ("gather_elements", checks.gather_elements, dtype)
    yield from _cases(*gathering, [*_ROW_LAYOUTS[:2], _ROW_LAYOUTS[-1]], quick=True, before=3)
    yield from _cases(*gathering, _ROW_LAYOUTS[2:4], before=1)


def _products(dtype: torch.dtype) -> Iterator[Case]:
    if not dtype.is_floating_point:
        return
    operator = "gather_matmul_scatter"
    for case in _cases(operator, checks.gather_matmul_scatter, dtype, _ROW_LAYOUTS, quick=True):
        yield dataclasses.replace(case, options={"columns": _PRODUCT_COLUMNS[case.setting.width]})
    yield from _cases(
        operator, checks.add_then_project, dtype, _ROW_LAYOUTS[:1], quick=True, columns=19
    )


def _training(dtype: torch.dtype) -> Iterator[Case]:
    if not dtype.is_floating_point:
        return
    pooling = ("pool_rows", training.pool_rows, dtype)
    yield from _cases(*pooling, _ROW_LAYOUTS[::2], quick=True, weighted=True)
    yield from _cases(*pooling, _ROW_LAYOUTS[1::2], weighted=False)
    operator = "apply_gradients_"
    stepping = (operator, training.apply_gradients, dtype)
    for number, kind in enumerate(get_args(Optimizer)):
        # The optimizers share the types between them for all but the first check.
        its_turn = dtype == FLOATS[number % len(FLOATS)]
        yield from _cases(*stepping, _ROW_LAYOUTS[:1], quick=its_turn, kind=kind, decay=0.1)
        if its_turn:
            yield from _cases(*stepping, _ROW_LAYOUTS[1::2], kind=kind)
            yield from _cases(*stepping, _ROW_LAYOUTS[2::2], kind=kind, pooled=True)
            for check in (training.a_step_ignores_its_company, training.a_step_reports_overflow):
                yield from _cases(operator, check, dtype, _ROW_LAYOUTS[:1], kind=kind)


def _extensions(dtype: torch.dtype) -> Iterator[Case]:
    if not dtype.is_floating_point:
        return
    zeroing = ("gather_matmul_scatter", checks.other_rows_are_zeroed, dtype)
    yield from _cases(*zeroing, [*_ROW_LAYOUTS[::2], _ROW_LAYOUTS[-1]], columns=133)
    layouts: list[_Layout] = [(43, _I64, "unique"), (301, _I64, "unique"), _ROW_LAYOUTS[-1]]
    yield from _cases("transform_rows_", checks.transform_rows, dtype, layouts)
    yield from _scores(dtype)
    if dtype == torch.float32:
        yield from _cases("apply_gradients_", checks.sgd_in_any_order, dtype, _ROW_LAYOUTS)
    else:
        rounding = ("apply_gradients_", training.stochastic_steps, dtype)
        yield from _cases(*rounding, _ROW_LAYOUTS[::2], kind="sgd")
        yield from _cases(*rounding, _ROW_LAYOUTS[1::2], kind="sgd", keyed=False)
        for kind in get_args(Optimizer)[1:]:
            yield from _cases(*rounding, _ROW_LAYOUTS[:1], kind=kind)


def _scores(dtype: torch.dtype) -> Iterator[Case]:
    scores = ("score_rows", scoring.score_rows, dtype)
    yield from _cases(*scores, _ROW_LAYOUTS[::2], queries=1)
    yield from _cases(*scores, _ROW_LAYOUTS[1::2], queries=7)
    yield from _cases(*scores, _ROW_LAYOUTS[::4], queries=67, normalize=True)
    for normalize in (False, True):
        company = ("score_rows", scoring.a_score_ignores_its_company, dtype, _ROW_LAYOUTS[:1])
        yield from _cases(*company, normalize=normalize)
