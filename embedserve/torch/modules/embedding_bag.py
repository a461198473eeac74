"""`torch.nn.EmbeddingBag`, on a table."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from embedserve import InvalidArgument, Table
from embedserve.core.bags import Bags, as_bags
from embedserve.core.dtypes import FLOAT32, Keys, Positions
from embedserve.torch.job import Job
from embedserve.torch.modules.base import TableModule
from embedserve.torch.modules.reader import Request
from embedserve.torch.modules.tracing import is_compiling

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
        if is_compiling(input):
            return self._traced(input, offsets, per_sample_weights).to(self.dtype)
        keys, bags, kept = self._bags(input, offsets, per_sample_weights)
        request = self._request(keys, bags, per_sample_weights)
        rows = self._read(request)
        if request.bags is None:
            rows = pool_here(rows, bags, self.mode, per_sample_weights, kept)
        elif self.mode == "mean":
            rows = rows / divisors(bags.sizes)
        return rows.to(input.device, self.dtype)

    def prefetch(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> None:
        """Start the read for a later call with equal arguments. Not in deterministic mode."""
        keys, bags, _ = self._bags(input, offsets, per_sample_weights)
        self._reader.prefetch([self._request(keys, bags, per_sample_weights)])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    @property
    def _must_know_padding(self) -> bool:
        return self.mode != "sum"

    def _bags(
        self, input: Tensor, offsets: Tensor | None, weights: Tensor | None
    ) -> tuple[Keys, Bags, Positions | None]:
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
        keys = keys.reshape(-1)
        kept = self._kept(keys)
        return (keys, bags.copy(), None) if kept is None else (keys[kept], only(bags, kept), kept)

    def _request(self, keys: Keys, bags: Bags, weights: Tensor | None) -> Request:
        return Request(
            [self], keys, None if needs_gradient(weights) or self.mode == "max" else bags
        )

    def _traced(self, input: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
        """The rows travel, and torch pools them. Row 0 is added for the padding."""
        rows = torch.nn.functional.pad(self._traced_rows(input), (0, 0, 1, 0))
        places = torch.arange(1, input.numel() + 1, device=input.device).view(input.shape)
        for padding in self._paddings:
            places = places * (input.long() != padding)
        return torch.nn.functional.embedding_bag(
            places,
            rows,
            None if offsets is None else offsets.long(),
            mode=self.mode,
            per_sample_weights=None if weights is None else weights.float(),
            include_last_offset=self.include_last_offset,
            padding_idx=0,
        )


def only(bags: Bags, kept: Positions) -> Bags:
    """The same bags, with just the keys at these ascending positions."""
    return Bags(
        kept.searchsorted(bags.offsets), None if bags.weights is None else bags.weights[kept]
    )


def needs_gradient(weights: object) -> bool:
    return torch.is_grad_enabled() and getattr(weights, "requires_grad", False)


def divisors(sizes: Positions) -> Tensor:
    """What makes each bag's sum its mean."""
    return torch.from_numpy(np.maximum(sizes, 1).astype(FLOAT32)[:, None])


def pool_here(
    rows: Tensor, bags: Bags, mode: str, weights: Tensor | None, kept: Positions | None
) -> Tensor:
    """Pool a row for each key, under autograd. `weights` are also for the keys not `kept`."""
    if weights is not None:
        weights = weights.to(rows).reshape(-1)
        weights = weights if kept is None else weights[torch.from_numpy(kept)]
    return torch.nn.functional.embedding_bag(
        torch.arange(len(rows), device=rows.device),
        rows,
        torch.from_numpy(bags.offsets[:-1]),
        mode=mode,
        per_sample_weights=weights,
    )
