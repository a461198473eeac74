"""`torch.nn.EmbeddingBag`, on a table."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from embedserve import InvalidArgument, Table
from embedserve.core.bags import Bags, as_bags
from embedserve.core.dtypes import FLOAT32, Keys, Positions
from embedserve.torch.job import Job
from embedserve.torch.module import TableModule
from embedserve.torch.reader import Request

_MODES = ("sum", "mean", "max")


class EmbeddingBag(TableModule):
    """Gives one row a bag, leaving `padding_idx` out. The other options are `Embedding`'s.

    The server pools, unless backward needs the rows themselves: for "max", and for weights that
    require a gradient.
    """

    def __init__(
        self,
        table: Table,
        job: Job | None = None,
        *,
        mode: Literal["sum", "mean", "max"] = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        freeze: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        if mode not in _MODES:
            raise InvalidArgument(f"mode must be one of {', '.join(_MODES)}; got {mode!r}")
        super().__init__(table, job, padding_idx=padding_idx, freeze=freeze, dtype=dtype)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        keys, bags, kept = self._bags(input, offsets, per_sample_weights)
        request = self._request(keys, bags, per_sample_weights)
        rows = self._read(request)
        if request.bags is None:
            rows = self._pool_here(rows, bags, per_sample_weights, kept)
        elif self.mode == "mean":
            rows = rows / torch.from_numpy(np.maximum(bags.sizes, 1).astype(FLOAT32)[:, None])
        return rows.to(input.device, self.dtype)

    def prefetch(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> None:
        """Start the read for a later call with equal arguments. Not in deterministic mode."""
        keys, bags, _ = self._bags(input, offsets, per_sample_weights)
        self._reader.prefetch(self._request(keys, bags, per_sample_weights))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def _bags(
        self, input: Tensor, offsets: Tensor | None, weights: Tensor | None
    ) -> tuple[Keys, Bags, Positions]:
        """The flat keys and their bags, without padding, and where in `input` those keys are."""
        if weights is not None and self.mode != "sum":
            raise InvalidArgument(f"{self}: per_sample_weights go with mode 'sum' only")
        keys = self._keys(input)
        bags = as_bags(
            self.table.definition,
            keys.shape,
            offsets,
            weights,
            include_last_offset=self.include_last_offset,
        )
        padding = self.padding_idx
        kept = np.arange(keys.size) if padding is None else np.flatnonzero(keys != padding)
        kept_weights = None if bags.weights is None else bags.weights[kept]
        return keys.reshape(-1)[kept], Bags(kept.searchsorted(bags.offsets), kept_weights), kept

    def _request(self, keys: Keys, bags: Bags, weights: Tensor | None) -> Request:
        learns_weights = torch.is_grad_enabled() and getattr(weights, "requires_grad", False)
        return Request(keys, None if learns_weights or self.mode == "max" else bags)

    def _pool_here(
        self, rows: Tensor, bags: Bags, weights: Tensor | None, kept: Positions
    ) -> Tensor:
        if weights is not None:
            weights = weights.to(rows).reshape(-1)[torch.from_numpy(kept)]
        return torch.nn.functional.embedding_bag(
            torch.arange(len(rows), device=rows.device),
            rows,
            torch.from_numpy(bags.offsets[:-1]),
            mode=self.mode,
            per_sample_weights=weights,
        )
