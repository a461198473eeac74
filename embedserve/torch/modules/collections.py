"""TorchRec's two collections, on tables. All tables of one dim are handled in one pass."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from itertools import accumulate
from typing import Any, Literal, NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor

from embedserve import FailedPrecondition, InvalidArgument, Table
from embedserve.client.steps import have_one_client
from embedserve.core.bags import Bags
from embedserve.core.dtypes import Positions
from embedserve.core.inputs import as_values
from embedserve.torch.job import Job
from embedserve.torch.modules import tracing
from embedserve.torch.modules.base import TableModule, read, with_zeros
from embedserve.torch.modules.embedding import Embedding
from embedserve.torch.modules.embedding_bag import (
    EmbeddingBag,
    divisors,
    needs_gradient,
    only,
    pool_here,
)
from embedserve.torch.modules.features import Features
from embedserve.torch.modules.reader import Reader, Request

Tables = Mapping[str, Table] | Sequence[Table]


class _Output(NamedTuple):
    """What one table gives for one feature."""

    name: str
    feature: str
    module: TableModule


class _Block(NamedTuple):
    """Some outputs of one dim, as one request. Their keys and their bags follow one another."""

    outputs: list[_Output]
    request: Request
    bags: Bags  # without padding
    kept: Positions | None  # the keys that are not padding
    weights: Tensor | None
    key_counts: list[int]  # by output, with padding
    bag_counts: list[int]


class _Collection(torch.nn.Module):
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
            _Output(f"{feature}@{name}" if uses[feature] > 1 else feature, feature, member)
            for name, member in members.items()
            for feature in self._features[name]
        ]
        self._members, self._option = dict(members), option  # is_weighted, or need_indices
        shared: dict[str, torch.nn.Parameter] = {}
        for member in members.values():  # a table is read once, so it is frozen as a whole
            member.placeholder = shared.setdefault(member._table_name, member.placeholder)
        self._given_configs: list[Any] | None = None
        self.job = self._outputs[0].module.job
        self._reader = Reader(self.job)
        names = list(map(_as_module_name, members))
        if len(set(names)) < len(names):
            raise InvalidArgument(f"some of {list(members)} differ only in dots and underscores")
        self.add_module(
            self._MEMBERS, torch.nn.ModuleDict(zip(names, members.values(), strict=True))
        )  # type: ignore[arg-type]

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
        self._reader.prefetch([block.request for block in self._blocks(self._parse(features))])

    def __prepare_scriptable__(self) -> None:
        tracing.refuse("torch.jit.script")

    def _forward(self, given: Any) -> Any:
        members = list(getattr(self, self._MEMBERS).values())
        if members != list(self._members.values()) or any(map(_has_hooks, members)):
            raise FailedPrecondition(
                f"a collection does not call its {self._MEMBERS}, so they cannot be replaced or "
                "hooked: put the hook on the collection"
            )
        features = self._parse(given)
        blocks = self._blocks(features)
        return self._finish(features, blocks, read(self._reader, [each.request for each in blocks]))

    def _finish(self, features: Features, blocks: list[_Block], results: list[Tensor]) -> Any:
        raise NotImplementedError

    def _parse(self, given: Any) -> Features:
        return Features(given, (output.feature for output in self._outputs), pooled=self._is_pooled)

    def _blocks(self, features: Features) -> list[_Block]:
        by_dim: dict[int, list[_Output]] = {}
        for output in self._outputs:
            by_dim.setdefault(output.module.embedding_dim, []).append(output)
        return [self._block(outputs, features) for outputs in by_dim.values()]

    def _block(self, outputs: list[_Output], features: Features) -> _Block:
        key_parts, size_parts = zip(*[features.by_name[o.feature] for o in outputs], strict=True)
        key_counts, keys = list(map(len, key_parts)), np.concatenate(key_parts)
        bags = Bags(np.concatenate([[0], *size_parts]).cumsum())
        weights = self._weights(outputs, features)
        if weights is not None:
            table = outputs[0].module.table.definition
            bags.weights = as_values(
                table, weights.float(), keys.shape, stored=False, what="weights"
            )
        modules, numbers = _by_table(output.module for output in outputs)
        owners = np.repeat(numbers, key_counts)
        kept = _kept([o.module for o in outputs], key_parts, key_counts)
        if kept is not None:
            keys, owners, bags = keys[kept], owners[kept], only(bags, kept)
        pools_at_once = self._is_pooled and not needs_gradient(weights)
        request = Request(modules, keys, bags if pools_at_once else None, owners)
        return _Block(outputs, request, bags, kept, weights, key_counts, list(map(len, size_parts)))

    def _weights(self, outputs: list[_Output], features: Features) -> Tensor | None:
        return None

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


class EmbeddingBagCollection(_Collection):
    """Pools each feature's bags. A forward is one round trip, for all of its `tables`.

    `tables` go by their own names, or by the keys of a mapping. A table reads the feature of that
    name, or those that `features` lists for it. A `KeyedJaggedTensor` gives a `KeyedTensor`. A dict
    of (keys, offsets[, weights]) gives a dict of (examples, dim).
    """

    _MEMBERS, _is_pooled = "embedding_bags", True

    def __init__(
        self,
        tables: Tables,
        job: Job | None = None,
        *,
        features: Mapping[str, Sequence[str]] | None = None,
        mode: Literal["sum", "mean"] = "sum",
        is_weighted: bool = False,
        freeze: bool = False,
    ) -> None:
        if mode not in (("sum",) if is_weighted else ("sum", "mean")):
            raise InvalidArgument(f"mode must be sum, or without weights mean; got {mode!r}")
        super().__init__()
        job = job or Job()
        members = {
            name: EmbeddingBag(table, job, mode=mode, include_last_offset=True, freeze=freeze)
            for name, table in _named(tables).items()
        }
        self._set_up(members, features, is_weighted)

    def is_weighted(self) -> bool:
        return self._option

    def embedding_bag_configs(self) -> list[Any]:
        """As TorchRec's models ask for them."""
        pooling = import_module("torchrec").PoolingType
        return self._configs("EmbeddingBagConfig", lambda m: {"pooling": pooling[m.mode.upper()]})

    def _weights(self, outputs: list[_Output], features: Features) -> Tensor | None:
        parts = [features.weights(output.feature, wanted=self._option) for output in outputs]
        return torch.cat(cast(list[Tensor], parts)) if self._option else None

    def _finish(self, features: Features, blocks: list[_Block], results: list[Tensor]) -> Any:
        pooled = [rows.to(features.device) for rows in map(_pooled, blocks, results)]
        jagged = features.jagged
        inverse = None if jagged is None else jagged.inverse_indices_or_none()
        first, dims = blocks[0], [output.module.embedding_dim for output in self._outputs]
        is_even = len(blocks) == 1 and len(set(first.bag_counts)) == 1
        if jagged is not None and inverse is None and is_even:  # then it takes one copy
            shape = len(dims), first.bag_counts[0], dims[0]
            values = pooled[0].view(shape).transpose(0, 1).reshape(shape[1], sum(dims))
        else:
            by_name = _by_name(self._outputs, blocks, pooled, lambda block: block.bag_counts)
            if jagged is None:
                return {o.name: by_name[o.name].to(o.module.dtype) for o in self._outputs}
            parts = list(by_name.values())
            if inverse is not None:  # each feature has had its repeated examples taken out
                places = dict(zip(*inverse, strict=True))
                parts = [by_name[o.name][places[o.feature].long()] for o in self._outputs]
            values = torch.cat(parts, dim=1)
        names = [output.name for output in self._outputs]
        return sys.modules["torchrec"].KeyedTensor(names, dims, values)


class EmbeddingCollection(_Collection):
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
        members = {name: Embedding(t, job, freeze=freeze) for name, t in _named(tables).items()}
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

    def _finish(self, features: Features, blocks: list[_Block], results: list[Tensor]) -> Any:
        whole = [
            with_zeros(rows, block.kept, sum(block.key_counts)).to(features.device)
            for block, rows in zip(blocks, results, strict=True)
        ]
        by_name = _by_name(self._outputs, blocks, whole, lambda block: block.key_counts)
        return {o.name: self._shaped(o, by_name[o.name], features) for o in self._outputs}

    def _shaped(self, output: _Output, rows: Tensor, features: Features) -> Any:
        if (shape := features.shapes.get(output.feature)) is not None:
            return rows.view(*shape, rows.shape[1]).to(output.module.dtype)
        given = features.given(output.feature)
        keys = given.values() if self._option else None
        return sys.modules["torchrec"].JaggedTensor(rows, keys, given.lengths())


def _pooled(block: _Block, rows: Tensor) -> Tensor:
    if block.request.bags is None:
        return pool_here(rows, block.bags, "sum", block.weights, block.kept)
    is_mean = [output.module.mode == "mean" for output in block.outputs]
    if not any(is_mean):
        return rows
    return rows / divisors(block.bags.sizes * np.repeat(is_mean, block.bag_counts))


def _by_name(
    outputs: list[_Output],
    blocks: list[_Block],
    results: list[Tensor],
    counts: Callable[[_Block], list[int]],
) -> dict[str, Tensor]:
    """In the order of `outputs`. Each is a copy, which its user may change in place."""
    parts = {
        output.name: part
        for block, rows in zip(blocks, results, strict=True)
        for output, part in zip(
            block.outputs, torch.split_with_sizes_copy(rows, counts(block)), strict=True
        )
    }
    return {output.name: parts[output.name] for output in outputs}


def _by_table(members: Iterable[TableModule]) -> tuple[list[TableModule], list[int]]:
    """A module for each distinct table, and the number of each member's table among those."""
    numbers: dict[str, int] = {}
    modules, owners = [], []
    for member in members:
        if (number := numbers.setdefault(member._table_name, len(modules))) == len(modules):
            modules.append(member)
        owners.append(number)
    return modules, owners


def _kept(members: list[TableModule], keys: Sequence[Any], counts: list[int]) -> Positions | None:
    """Where the joined `keys` of all members are not padding, or None if none of them has any."""
    parts = list(map(TableModule._kept, members, keys))
    if all(part is None for part in parts):
        return None
    starts = accumulate(counts, initial=0)
    return np.concatenate(
        [
            start + (np.arange(count) if part is None else part)
            for start, count, part in zip(starts, counts, parts, strict=False)
        ]
    )


def _as_module_name(name: str) -> str:
    """It may hold no dot, and may not be an attribute of its `ModuleDict`, as "items" is."""
    name = name.replace(".", "_")
    return f"{name}_" if hasattr(torch.nn.ModuleDict(), name) else name


def _has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


@torch._disable_dynamo  # unlike `torch.compiler.disable`, it does not import the compiler yet
def _compile_a_collection_without_fullgraph(collection: _Collection, features: Any) -> Any:
    """Runs between two graphs. Its name is the advice in the error that `fullgraph=True` gives."""
    return collection._forward(features)


def _named(tables: Tables) -> dict[str, Table]:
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
