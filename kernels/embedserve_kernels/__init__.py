"""Scatter, gather and fused gather-matmul-scatter operators on torch tensors, for CPU and NPU."""

from embedserve_kernels.backend import Backend, Optimizer, Reduction, Rounding, Rule
from embedserve_kernels.dispatch import backend_for
from embedserve_kernels.operators import (
    gather_elements,
    gather_matmul_scatter,
    gather_rows,
    index_add_,
    index_reduce_,
    masked_scatter_,
    scatter_elements_,
    scatter_nd_add_,
    scatter_rows_,
)
from embedserve_kernels.optimizers import apply_gradients_
from embedserve_kernels.pooling import pool_rows

__all__ = [
    "Backend",
    "Optimizer",
    "Reduction",
    "Rounding",
    "Rule",
    "apply_gradients_",
    "backend_for",
    "gather_elements",
    "gather_matmul_scatter",
    "gather_rows",
    "index_add_",
    "index_reduce_",
    "masked_scatter_",
    "pool_rows",
    "scatter_elements_",
    "scatter_nd_add_",
    "scatter_rows_",
]
