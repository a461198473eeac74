"""What the two collections have in common."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor

from embedserve import FailedPrecondition, InvalidArgument, Table
from embedserve.client.steps import have_one_client
from embedserve.torch.collections.blocks import Batch, Output, blocks_of
from embedserve.torch.collections.features import Features
from embedserve.torch.modules import tracing
from embedserve.torch.modules.base import TableModule, read
from embedserve.torch.modules.reader import Reader
from embedserve.torch.training.backward import never_compiled

Tables: TypeAlias = Mapping[str, Table] | Sequence[Table]


class Collection(torch.nn.Module):
    """It has a module for each table, to freeze or cast it by, and reads for all at once."""

    _MEMBERS: str  # TorchRec's name for those modules
    _is_pooled: bool

    @classmethod
    def _of(cls, members: Mapping[str, TableModule], configs: list[Any], option: bool) -> Self:
        """The counterpart of a collection of TorchRec's."""
        collection = cls.__new__(cls)
        torch.nn.Module.__init__(collection)
        collection._set_up(members, {each.name: each.feature_names for each in configs}, option)
        collection._given_configs = configs
        return collection

    def _set_up(
        self,
        members: Mapping[str, TableModule],
        features: Mapping[str, Sequence[str]] | None,
        option: bool,
    ) -> None:
        self._features = {name: [name] for name in members} | _checked(features or {}, members)
        uses = Counter(feature for own in self._features.values() for feature in own)
        self._outputs = [
            Output(f"{feature}@{name}" if uses[feature] > 1 else feature, feature, member)
            for name, member in members.items()
            for feature in self._features[name]
        ]
        self._blocks = blocks_of(self._outputs)
        self._members, self._option = dict(members), option  # is_weighted, or need_indices
        shared: dict[str, torch.nn.Parameter] = {}
        for member in members.values():  # a table is read once, so it is frozen as a whole
            member._show_placeholder(shared.setdefault(member._table_name, member.placeholder))
        self._given_configs: list[Any] | None = None
        self.job = self._outputs[0].module.job
        self._reader = Reader(self.job)
        children = {_as_module_name(name): member for name, member in members.items()}
        if len(children) < len(members):
            raise InvalidArgument(f"some of {list(members)} differ only in dots and underscores")
        self.add_module(self._MEMBERS, torch.nn.ModuleDict(children))

    @property
    def tables(self) -> dict[str, Table]:
        return {name: member.table for name, member in self._members.items()}

    @property
    def device(self) -> torch.device:
        return self._outputs[0].module.placeholder.device

    def forward(self, features: Any) -> Any:
        if tracing.is_compiling(features):
            return _compile_a_collection_without_fullgraph(self, features)
        return self._forward(features)

    def prefetch(self, features: Any) -> None:
        """Start the read for a later call with equal features. Not in deterministic mode."""
        batches = self._batches(Features(features, pooled=self._is_pooled))
        self._reader.prefetch([batch.request for batch in batches])

    def __prepare_scriptable__(self) -> None:
        tracing.refuse("torch.jit.script")

    def _forward(self, given: Any) -> Any:
        members = list(getattr(self, self._MEMBERS).values())
        if members != list(self._members.values()) or any(map(_has_hooks, members)):
            raise FailedPrecondition(
                f"a collection does not call its {self._MEMBERS}, so they cannot be replaced or "
                "hooked: put the hook on the collection"
            )
        features = Features(given, pooled=self._is_pooled)
        batches = self._batches(features)
        results = read(self._reader, [batch.request for batch in batches])
        return self._finish(features, batches, results)

    def _batches(self, features: Features) -> list[Batch]:
        return [
            block.batch(features, self._weights(features, block.features), pooled=self._is_pooled)
            for block in self._blocks
        ]

    def _weights(self, features: Features, names: list[str]) -> Tensor | None:
        return None

    def _finish(self, features: Features, batches: list[Batch], results: list[Tensor]) -> Any:
        raise NotImplementedError

    def _configs(self, kind: str, options: Callable[[TableModule], dict[str, Any]]) -> list[Any]:
        config = getattr(import_module("torchrec"), kind)
        return self._given_configs or [
            config(
                member.num_embeddings or 2**63 - 1,
                member.embedding_dim,
                name,
                feature_names=self._features[name],
                **options(member),
            )
            for name, member in self._members.items()
        ]


def named(tables: Tables) -> dict[str, Table]:
    each = list(tables.values()) if isinstance(tables, Mapping) else tables
    if not (isinstance(each, Sequence) and each and all(isinstance(t, Table) for t in each)):
        raise InvalidArgument(
            f"expected a list or a dict of tables, as Client.table() returns; got {tables!r:.80}. "
            "convert() takes a collection of TorchRec's"
        )
    if not have_one_client(each):
        raise InvalidArgument("the tables of a collection must come from one client")
    return dict(tables) if isinstance(tables, Mapping) else {table.name: table for table in each}


def _checked(
    features: Mapping[str, Sequence[str]], members: Mapping[str, TableModule]
) -> dict[str, list[str]]:
    for name, own in features.items():
        if name not in members:
            raise InvalidArgument(f"features names {name!r}, which is not among {list(members)}")
        if isinstance(own, str) or not own or len(set(own)) < len(own):
            raise InvalidArgument(f"the features of {name!r} must be distinct names; got {own!r}")
    return {name: list(own) for name, own in features.items()}


def _as_module_name(name: str) -> str:
    """It may hold no dot, and may not be an attribute of its `ModuleDict`, as "items" is."""
    name = name.replace(".", "_")
    return f"{name}_" if hasattr(torch.nn.ModuleDict(), name) else name


def _has_hooks(module: torch.nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


@never_compiled
def _compile_a_collection_without_fullgraph(collection: Collection, features: Any) -> Any:
    """Runs between two graphs. Its name is the advice in the error that `fullgraph=True` gives."""
    return collection._forward(features)
