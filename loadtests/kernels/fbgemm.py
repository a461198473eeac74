"""FBGEMM's CPU operators on our tensors, without the cost of its module or of autograd."""

import importlib

import torch
from torch import Tensor

_SUM, _ON_HOST, _FLOAT32 = 0, 3, 0


def load() -> None:
    """Register the operators, or raise ImportError."""
    importlib.import_module("fbgemm_gpu")


class Table:
    """One table, described as FBGEMM's batched operators want it."""

    def __init__(self, rows: Tensor) -> None:
        height, self._width = rows.shape
        self._weights, self._index_bits = rows.view(-1), height.bit_length()
        self._start, self._heights = torch.tensor([0]), torch.tensor([0, height])
        self._widths = torch.tensor([0, self._width], dtype=torch.int32)
        self._placement = torch.tensor([_ON_HOST], dtype=torch.int32)

    def pool(self, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        layout = (self._start, self._widths, self._width, self._heights)
        sums: Tensor = torch.ops.fbgemm.split_embedding_codegen_forward_cpu.default(
            self._weights, *layout, indices, offsets, _SUM, weights, _FLOAT32
        )
        return sums

    def rowwise_adagrad(
        self,
        state: Tensor,
        indices: Tensor,
        offsets: Tensor,
        gradients: Tensor,
        lr: Tensor,
        eps: float,
    ) -> None:
        """The exact kind, which merges duplicates; one gradient a bag."""
        torch.ops.fbgemm.split_embedding_backward_codegen_rowwise_adagrad_cpu.default(
            gradients,
            self._weights,
            *(self._placement, self._start, self._widths, self._width),
            *(self._heights, self._index_bits, indices, offsets, _SUM),
            None,  # no weights
            False,  # no stochastic rounding
            *(state.view(-1), self._placement, self._start),
            lr,
            eps,
        )
