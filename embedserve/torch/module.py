"""What `Embedding` and `EmbeddingBag` have in common."""

from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from embedserve import FailedPrecondition, InvalidArgument, Table
from embedserve.core.dtypes import Keys
from embedserve.core.inputs import as_keys
from embedserve.core.scalars import as_integer
from embedserve.torch.backward import watched
from embedserve.torch.gradients import Gradients
from embedserve.torch.job import Job
from embedserve.torch.reader import Reader, Request


class TableModule(torch.nn.Module):
    """It has no parameters: the rows and their optimizer are the table's."""

    def __init__(
        self,
        table: Table,
        job: Job | None = None,
        *,
        padding_idx: int | None = None,
        freeze: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        _check_arguments(table, job, freeze, dtype)
        self.table, self.job = table, job or Job()
        self.num_embeddings, self.embedding_dim = table.definition.key_limit, table.dim
        self.padding_idx = None if padding_idx is None else _padding_key(table, padding_idx)
        self.dtype, self._frozen = dtype, freeze
        self._table_name = table.name  # as the job knows it, also after a rename
        self._reader = Reader(table, self.job)
        if not freeze:
            self.job.enrol(table)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.table.name!r}, {self.embedding_dim}{padding}"

    def __getstate__(self) -> NoReturn:
        raise FailedPrecondition(
            f"{self} holds connections, and cannot be copied or pickled: save the model's "
            "state_dict(), and the rows with a snapshot"
        )

    def _keys(self, input: Tensor) -> Keys:
        """A copy, since the caller may refill `input` before backward."""
        if not isinstance(input, Tensor):
            raise InvalidArgument(f"{self}: input must be a tensor; got {type(input).__name__}")
        return np.array(as_keys(self.table.definition, input))

    def _read(self, request: Request) -> Tensor:
        """The rows, on the CPU. While training, their gradient goes to the job."""
        rows = self._reader.read(request)
        if self._frozen or not (self.training and torch.is_grad_enabled()):
            return torch.from_numpy(rows)
        receive, keys, bags = self.job.receiver(self._table_name), request.keys, request.bags
        spread = () if bags is None else (bags.of_keys(), bags.weights)
        return watched(rows, lambda gradient: receive(Gradients.of(keys, gradient, *spread)))


def _check_arguments(table: Table, job: Job | None, freeze: bool, dtype: torch.dtype) -> None:
    if not isinstance(table, Table):
        raise InvalidArgument(f"expected a table, as Client.table() returns; got {table!r}")
    if not isinstance(job, Job | None):
        raise InvalidArgument(f"{table.definition}: job must be a Job; got {job!r}")
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise InvalidArgument(f"{table.definition}: dtype must be a torch float; got {dtype!r}")
    if table.dtype == "int32":
        raise InvalidArgument(f"{table.definition}: an int32 table cannot be an embedding")
    if not (freeze or table.definition.optimizer):
        raise InvalidArgument(
            f"{table.definition} was created without an optimizer: give it one, or pass freeze=True"
        )


def _padding_key(table: Table, padding_idx: int) -> int:
    what, limit = f"{table.definition}: padding_idx", table.definition.key_limit
    if limit is None:
        return int(as_keys(table.definition, as_integer(padding_idx, what, -(2**63), 2**64 - 1)))
    return as_integer(padding_idx, what, -limit, limit - 1) % limit  # from the end, as in torch
