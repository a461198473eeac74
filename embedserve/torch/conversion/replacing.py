"""Puts modules that read tables in the place of a model's own."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

from torch import nn

from embedserve import Client, InvalidArgument, Table
from embedserve.core.dtypes import dtype_name
from embedserve.core.optimizers import Optimizer
from embedserve.torch.collections import EmbeddingBagCollection, EmbeddingCollection
from embedserve.torch.conversion.survey import Local, Survey, members_of
from embedserve.torch.conversion.tables import check_creatable, existing_table, new_table
from embedserve.torch.job import Job
from embedserve.torch.modules.base import TableModule
from embedserve.torch.modules.embedding import Embedding
from embedserve.torch.modules.embedding_bag import EmbeddingBag
from embedserve.torch.training.placeholders import new_placeholder

M = TypeVar("M", bound=nn.Module)


def convert(
    model: M,
    client: Client,
    job: Job,
    *,
    optimizer: Optimizer | None = None,
    prefix: str = "",
    deterministic: bool | None = None,
    dtype: Literal["float32", "float16", "bfloat16"] | None = None,
    rounding: Literal["nearest", "stochastic"] | None = None,
) -> M:
    """Replace torch's embeddings and TorchRec's collections, at any depth, and return the model.

    A table is named `prefix`, the module's path and, in a collection, the config's name. A new one
    gets the module's weights and these settings; one that exists keeps its own. The model is
    changed in place, and only once every module has been found fit.
    """
    for given, kind in ((model, nn.Module), (client, Client), (job, Job), (prefix, str)):
        if not isinstance(given, kind):
            raise InvalidArgument(f"convert() expected a {kind.__name__}; got {given!r:.80}")
    if not isinstance(optimizer, Optimizer | None):
        raise InvalidArgument(
            "optimizer must be embedserve's SGD, Adagrad, RowwiseAdagrad or Adam; "
            f"got {optimizer!r:.80}"
        )
    survey = Survey(prefix)
    survey.visit(model, "")
    if not survey.modules:
        raise InvalidArgument(f"{type(model).__name__} has no embedding left to convert")
    survey.check_ties(model)

    job._attach(client)  # first, since a resume may bring back tables
    settings = {
        "optimizer": optimizer,
        "deterministic": deterministic,
        "dtype": None if dtype is None else dtype_name(dtype),
        "rounding": rounding,
    }
    found = {id_: existing_table(client, each, settings) for id_, each in survey.weights.items()}
    for id_, weight in survey.weights.items():
        if found[id_] is None:
            check_creatable(weight, settings)
    tables = {
        id_: found[id_] or new_table(client, job, weight, settings)
        for id_, weight in survey.weights.items()
    }

    counterpart = _Counterparts(job, lambda module: tables[id(module.weight)])
    for path, module in survey.modules.items():
        if not path:
            return cast(M, counterpart(module))
        parent, _, name = path.rpartition(".")
        setattr(model.get_submodule(parent), name, counterpart(module))
    return model


class _Counterparts:
    """Makes each once, so that what was shared stays shared."""

    def __init__(self, job: Job, table_of: Callable[[Local], Table]) -> None:
        self._job, self._table_of = job, table_of
        self._made: dict[nn.Module, nn.Module] = {}
        self._placeholders: dict[str, nn.Parameter] = {}

    def __call__(self, module: nn.Module) -> Any:
        if module not in self._made:
            made = self._single(module) if isinstance(module, Local) else self._collection(module)
            self._made[module] = made.train(module.training)
        return self._made[module]

    def _collection(self, collection: Any) -> nn.Module:
        pairs = members_of(collection)
        members, configs = {c.name: self(member) for c, member in pairs}, [c for c, _ in pairs]
        if hasattr(collection, "embedding_bags"):
            return EmbeddingBagCollection._of(members, configs, collection.is_weighted())
        return EmbeddingCollection._of(members, configs, collection.need_indices())

    def _single(self, module: Local) -> TableModule:
        weight, table = module.weight, self._table_of(module)
        options: dict[str, Any] = {"padding_idx": module.padding_idx, "dtype": weight.dtype}
        kind: type[TableModule] = Embedding
        if isinstance(module, nn.EmbeddingBag):
            kind = EmbeddingBag
            options |= {"mode": module.mode, "include_last_offset": module.include_last_offset}
        made = kind(table, self._job, freeze=True, **options)
        placeholder = new_placeholder(weight.requires_grad, like=weight)
        made._show_placeholder(self._placeholders.setdefault(table.name, placeholder))
        made.num_embeddings = module.num_embeddings
        if table.definition.optimizer:  # even if frozen, so that it has its group when it thaws
            self._job.enrol(table)
        return made
