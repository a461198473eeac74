"""TorchRec's `EmbeddingCollection`, on tables."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from embedserve import FailedPrecondition
from embedserve.torch.collections.base import Collection, Tables, named
from embedserve.torch.collections.blocks import Batch, Output, by_name
from embedserve.torch.collections.features import Features
from embedserve.torch.job import Job
from embedserve.torch.modules.base import with_zeros
from embedserve.torch.modules.embedding import Embedding


class EmbeddingCollection(Collection):
    """Gives a row for each key of each feature. The arguments are `EmbeddingBagCollection`'s.

    A `KeyedJaggedTensor` gives a dict of `JaggedTensor`s, which with `need_indices` have the keys
    as their weights. A dict of keys gives a dict of rows, in the shape of the keys.
    """

    _MEMBERS, _is_pooled = "embeddings", False

    def __init__(
        self,
        tables: Tables,
        job: Job | None = None,
        *,
        features: Mapping[str, Sequence[str]] | None = None,
        need_indices: bool = False,
        freeze: bool = False,
    ) -> None:
        super().__init__()
        job = job or Job()
        members = {name: Embedding(t, job, freeze=freeze) for name, t in named(tables).items()}
        self._set_up(members, features, need_indices)

    def need_indices(self) -> bool:
        return self._option

    def embedding_dim(self) -> int:
        dims = {member.embedding_dim for member in self._members.values()}
        if len(dims) > 1:
            raise FailedPrecondition(f"the collection's tables have several dims: {sorted(dims)}")
        return dims.pop()

    def embedding_configs(self) -> list[Any]:
        """As TorchRec's models ask for them."""
        return self._configs("EmbeddingConfig", lambda _: {})

    def embedding_names_by_table(self) -> list[list[str]]:
        members = self._members.values()
        return [[o.name for o in self._outputs if o.module is member] for member in members]

    def _finish(self, features: Features, batches: list[Batch], results: list[Tensor]) -> Any:
        parts: dict[str, Tensor] = {}
        for batch, rows in zip(batches, results, strict=True):
            whole = with_zeros(rows, batch.kept, sum(batch.key_counts)).to(features.device)
            parts |= by_name(batch.outputs, whole, batch.key_counts)
        return {o.name: self._shaped(o, parts[o.name], features) for o in self._outputs}

    def _shaped(self, output: Output, rows: Tensor, features: Features) -> Any:
        if (shape := features.shapes.get(output.feature)) is not None:
            return rows.view(*shape, rows.shape[1]).to(output.module.dtype)
        given = features.given(output.feature)
        keys = given.values() if self._option else None
        return sys.modules["torchrec"].JaggedTensor(rows, keys, given.lengths())
