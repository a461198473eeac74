"""`torch.nn.Embedding`, on a table."""

import numpy as np
import torch
from torch import Tensor

from embedserve.core.dtypes import Keys
from embedserve.torch.module import TableModule
from embedserve.torch.reader import Request


class Embedding(TableModule):
    """Gives each key's row, as `dtype` on the input's device. `padding_idx` reads as zeros.

    Modules that train together share a `job`; without one, a module has its own. Nothing is pushed
    with `freeze`, in `eval()` or under `no_grad()`.
    """

    def forward(self, input: Tensor) -> Tensor:
        keys = self._keys(input).reshape(-1)
        request = self._request(keys)
        rows = self._read(request)
        if len(request.keys) < len(keys):
            places = torch.from_numpy(np.flatnonzero(keys != self.padding_idx))
            rows = rows.new_zeros(len(keys), self.embedding_dim).index_copy(0, places, rows)
        return rows.view(*input.shape, self.embedding_dim).to(input.device, self.dtype)

    def prefetch(self, input: Tensor) -> None:
        """Start the read for a later call with an equal input. Not in deterministic mode."""
        self._reader.prefetch(self._request(self._keys(input).reshape(-1)))

    def _request(self, keys: Keys) -> Request:
        return Request(keys if self.padding_idx is None else keys[keys != self.padding_idx])
