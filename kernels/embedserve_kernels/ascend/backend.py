"""The `ExtendedBackend` of the Ascend 950PR."""

import torch
from torch import Tensor

from ..backend import Reduction, Rule
from ..transform import transform_in_blocks
from .apply_gradients import apply_gradients_
from .chips import Chip, detect_chip
from .count_nonfinite import count_nonfinite_rows
from .gather_elements import gather_elements
from .gather_matmul_scatter import gather_matmul_scatter, launch_product
from .gather_rows import gather_rows
from .index_add import add_elements_, index_add_
from .index_reduce import index_reduce_
from .masked_scatter import masked_scatter_
from .pool_rows import pool_rows
from .samples import server_calls
from .scatter_elements import scatter_elements_
from .scatter_rows import scatter_rows_
from .score_rows import score_rows
from .tiles import plan_transform


class AscendBackend:
    """Triton-Ascend kernels, queued on the current stream; only `count_nonfinite_rows` waits.

    Without arguments it runs on the current NPU. Under Triton's interpreter, name a `chip` and
    the device "cpu". An empty call launches nothing. The arithmetic operators never read their
    results back, so for a float target they cannot rule out an overflow.

    On 2-D tables whose rows are not narrow, `index_add_`, `gather_rows` and `pool_rows` do not use
    the table's length: an index may name a row of another table, further up in memory.
    """

    name = "ascend"

    def __init__(self, chip: Chip | None = None, device: str = "npu") -> None:
        self.chip = chip or detect_chip()
        self.device = torch.device(device)

    def warm_up(self) -> None:
        for call in server_calls():
            call.run(self, self.device)

    def index_add_(
        self,
        target: Tensor,
        indices: Tensor,
        values: Tensor,
        *,
        alpha: float = 1,
        deterministic: bool = False,
        unique: bool = False,
    ) -> bool:
        if values.numel():
            index_add_(
                self.chip,
                target,
                indices,
                values,
                alpha=alpha,
                deterministic=deterministic,
                unique=unique,
            )
        return _may_overflow(values)

    def index_reduce_(
        self,
        target: Tensor,
        indices: Tensor,
        values: Tensor,
        reduce: Reduction,
        *,
        include_self: bool = True,
        deterministic: bool = False,
        unique: bool = False,
    ) -> bool:
        if values.numel():
            index_reduce_(
                self.chip, target, indices, values, reduce, include_self=include_self, unique=unique
            )
        return _may_overflow(values)

    def scatter_rows_(
        self, target: Tensor, indices: Tensor, values: Tensor, *, unique: bool = False
    ) -> None:
        if values.numel():
            scatter_rows_(self.chip, target, indices, values, unique=unique)

    def gather_rows(self, source: Tensor, indices: Tensor, out: Tensor) -> None:
        if out.numel():
            gather_rows(self.chip, source, indices, out)

    def scatter_elements_(
        self, target: Tensor, indices: Tensor, values: Tensor, *, index_base: int = 0
    ) -> None:
        if values.numel():
            scatter_elements_(
                self.chip, target[:, None], indices, values[:, None], index_base=index_base
            )

    def add_elements_(
        self,
        target: Tensor,
        indices: Tensor,
        values: Tensor,
        *,
        index_base: int = 0,
        alpha: float = 1,
        deterministic: bool = False,
    ) -> bool:
        if values.numel():
            add_elements_(
                self.chip,
                target,
                indices,
                values,
                index_base=index_base,
                alpha=alpha,
                deterministic=deterministic,
            )
        return _may_overflow(values)

    def masked_scatter_(self, target: Tensor, mask: Tensor, source: Tensor) -> None:
        if mask.numel() and source.numel():
            masked_scatter_(self.chip, target, mask, source)

    def gather_elements(self, source: Tensor, indices: Tensor, out: Tensor) -> None:
        if out.numel():
            gather_elements(self.chip, source, indices, out)

    def gather_matmul_scatter(
        self,
        a: Tensor,
        b: Tensor,
        indices: Tensor,
        out: Tensor,
        *,
        unique: bool = False,
        zero: bool = False,
    ) -> None:
        if indices.numel() and out.numel():
            gather_matmul_scatter(self.chip, a, b, indices, out, unique=unique, zero=zero)
        elif zero:
            out.zero_()

    def transform_rows_(self, target: Tensor, indices: Tensor, matrix: Tensor) -> None:
        if not indices.numel() or not matrix.numel():
            return
        if plan := plan_transform(self.chip, len(indices), len(matrix), target.element_size()):
            launch_product(plan, plan.cores, target, matrix, indices.long(), target)
        else:
            transform_in_blocks(self, target, indices, matrix)

    def score_rows(
        self,
        source: Tensor,
        queries: Tensor,
        scores: Tensor,
        peaks: Tensor,
        *,
        normalize: bool = False,
    ) -> None:
        if scores.numel():
            score_rows(self.chip, source, queries, scores, peaks, normalize=normalize)

    def count_nonfinite_rows(self, source: Tensor, indices: Tensor) -> int:
        if indices.numel() and source.numel():
            return count_nonfinite_rows(self.chip, source, indices)
        return 0

    def pool_rows(
        self,
        source: Tensor,
        indices: Tensor,
        offsets: Tensor,
        out: Tensor,
        *,
        weights: Tensor | None = None,
    ) -> None:
        if indices.numel() and out.numel():
            pool_rows(self.chip, source, indices, offsets, out, weights)
        else:
            out.zero_()

    def apply_gradients_(
        self,
        target: Tensor,
        state: Tensor | None,
        indices: Tensor,
        gradients: Tensor,
        rule: Rule,
        *,
        sources: Tensor | None = None,
        scales: Tensor | None = None,
        unique: bool = False,
        deterministic: bool = True,
        keys: Tensor | None = None,
    ) -> bool:
        if not indices.numel() or not target.numel():
            return False
        plain_sgd = rule.kind == "sgd" and not rule.weight_decay
        one_each = sources is None and scales is None
        if plain_sgd and one_each and not deterministic and target.dtype == torch.float32:
            return self.index_add_(target, indices, gradients, alpha=-rule.lr, unique=unique)
        operands = (target, state, indices, gradients, rule)
        apply_gradients_(
            self.chip, *operands, sources=sources, scales=scales, unique=unique, keys=keys
        )
        return True


def _may_overflow(values: Tensor) -> bool:
    return values.is_floating_point() and values.numel() > 0
