"""`transform_rows_` for rows too long for a backend's product to hold while it overwrites them."""

import torch
from torch import Tensor

from embedserve_kernels.backend import Backend

_BLOCK_BYTES = 8 * 2**20


def transform_in_blocks(backend: Backend, target: Tensor, indices: Tensor, matrix: Tensor) -> None:
    """Sets the old rows aside a block at a time, so that memory does not grow with the batch."""
    width = len(matrix)
    if not len(indices) or not width:
        return
    block_rows = min(len(indices), max(1, _BLOCK_BYTES // (width * target.element_size())))
    positions = torch.arange(block_rows, dtype=indices.dtype, device=target.device)
    for block in torch.split(indices, block_rows):
        old, new = target.new_empty((len(block), width)), target.new_empty((len(block), width))
        backend.gather_rows(target, block, old)
        backend.gather_matmul_scatter(old, matrix, positions[: len(block)], new, unique=True)
        backend.scatter_rows_(target, block, new, unique=True)
