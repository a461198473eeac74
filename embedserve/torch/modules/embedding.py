"""`torch.nn.Embedding`, on a table."""

from torch import Tensor

from embedserve.torch.modules.base import TableModule, with_zeros
from embedserve.torch.modules.tracing import is_compiling


class Embedding(TableModule):
    """Gives each key's row, as `dtype` on the input's device. `padding_idx` reads as zeros.

    Modules that train together share a `job`; without one, a module has its own. `freeze` is
    `requires_grad_(False)`.
    """

    def forward(self, input: Tensor) -> Tensor:
        if is_compiling(input):
            rows = self._traced_rows(input)
        else:
            request, kept = self._rows_request(self._keys(input).reshape(-1))
            rows = with_zeros(self._read(request), kept, input.numel())
        return rows.view(*input.shape, self.embedding_dim).to(input.device, self.dtype)

    def prefetch(self, input: Tensor) -> None:
        """Start the read for a later call with an equal input. Not in deterministic mode."""
        self._reader.prefetch([self._rows_request(self._keys(input).reshape(-1))[0]])
