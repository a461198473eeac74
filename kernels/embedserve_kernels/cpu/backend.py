"""The CPU kernels behind the `Backend` interface."""

import torch
from torch import Tensor

from embedserve_kernels.backend import SCORE_BLOCK, Reduction, Rule
from embedserve_kernels.cpu.apply_gradients import apply_gradients_
from embedserve_kernels.cpu.count_nonfinite_rows import count_nonfinite_rows
from embedserve_kernels.cpu.fold import ADD, OPERATIONS, fold_
from embedserve_kernels.cpu.formats import FORMATS
from embedserve_kernels.cpu.gather_elements import gather_elements
from embedserve_kernels.cpu.gather_matmul_scatter import can_overwrite, gather_matmul_scatter
from embedserve_kernels.cpu.gather_rows import gather_rows
from embedserve_kernels.cpu.masked_scatter import masked_scatter_
from embedserve_kernels.cpu.pool_rows import pool_rows
from embedserve_kernels.cpu.scatter_elements import scatter_elements_
from embedserve_kernels.cpu.scatter_rows import scatter_rows_
from embedserve_kernels.cpu.score_rows import score_rows
from embedserve_kernels.transform import transform_in_blocks


class CpuBackend:
    """Always deterministic, whatever the mode and the number of threads."""

    name = "cpu"

    scatter_rows_ = staticmethod(scatter_rows_)
    gather_rows = staticmethod(gather_rows)
    scatter_elements_ = staticmethod(scatter_elements_)
    masked_scatter_ = staticmethod(masked_scatter_)
    gather_elements = staticmethod(gather_elements)
    gather_matmul_scatter = staticmethod(gather_matmul_scatter)
    count_nonfinite_rows = staticmethod(count_nonfinite_rows)
    pool_rows = staticmethod(pool_rows)
    score_rows = staticmethod(score_rows)
    apply_gradients_ = staticmethod(apply_gradients_)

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
        return fold_(target, indices, values, ADD, alpha=alpha, unique=unique)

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
        operation = OPERATIONS[reduce]
        return fold_(target, indices, values, operation, include_self=include_self, unique=unique)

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
        return fold_(target, indices, values, ADD, alpha=alpha, index_base=index_base)

    def transform_rows_(self, target: Tensor, indices: Tensor, matrix: Tensor) -> None:
        if can_overwrite(len(matrix)):
            gather_matmul_scatter(target, matrix, indices, target, unique=True)
        else:
            transform_in_blocks(self, target, indices, matrix)

    def warm_up(self) -> None:
        indices = torch.zeros(1, dtype=torch.int64, device="cpu")
        for dtype in FORMATS:
            table, values, out = indices.new_zeros((3, 1, 1), dtype=dtype)
            self.index_add_(table, indices, values)
            self.scatter_rows_(table, indices, values)
            self.gather_rows(table, indices, out)
            self.scatter_elements_(table[0], indices, values[0])
            if dtype.is_floating_point:
                self.index_add_(table, indices, values.float())
                self.count_nonfinite_rows(table, indices)
                self.gather_matmul_scatter(table, values, indices, out)
                self.pool_rows(table, indices, indices.repeat(2), out.float())
                scores = table.new_empty((1, 1, SCORE_BLOCK), dtype=torch.float32)
                self.score_rows(table, values.float(), scores, out.float())
                for gradients in (values, values.float()):
                    self.apply_gradients_(table, None, indices, gradients, Rule("sgd", lr=0))
