"""Finds a model's embeddings, and refuses those that a table cannot stand in for."""

import sys
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from embedserve import InvalidArgument, Normal, Uniform
from embedserve.core.initializers import Initializer
from embedserve.core.scalars import as_name

Local: TypeAlias = nn.Embedding | nn.EmbeddingBag

DTYPES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


@dataclass
class Weight:
    """What becomes one table, however many modules share it. `path` is the first one's."""

    name: str
    path: str
    tensor: Tensor
    padding_idx: int | None
    initializer: Initializer | None  # what the module would draw its rows from, where that is known

    def refusal(self, reason: str) -> InvalidArgument:
        return _refusal(self.path, reason)


@dataclass
class Survey:
    """`modules` are by path, and one that is in two places is under both. `weights` are by id."""

    prefix: str
    modules: dict[str, nn.Module] = field(default_factory=dict)
    weights: dict[int, Weight] = field(default_factory=dict)

    def visit(self, module: nn.Module, path: str) -> None:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise _refusal(
                path, "DistributedDataParallel holds on to its weights; convert it first"
            )
        if isinstance(module, Local):
            self._add(module, path, Normal())
        elif kind := collection_kind(module):
            _check_plain(module, path, kind)
            for config, member in members_of(module):
                self._add(member, _joined(path, config.name), _initializer_of(config))
        else:
            for name, child in module._modules.items():
                if child is not None:
                    self.visit(child, _joined(path, name))
            return
        self.modules[path] = module

    def check_ties(self, model: nn.Module) -> None:
        """A weight whose memory another parameter uses too would silently stop being shared."""
        owners: dict[int, Weight] = {}
        for each in self.weights.values():
            if address := each.tensor.data_ptr():  # which is 0 on the meta device
                first = owners.setdefault(address, each)
                if first is not each and (first.tensor.requires_grad or each.tensor.requires_grad):
                    raise each.refusal(
                        f"its weight shares memory with that of {first.path!r}; give both modules "
                        "one parameter, or each a copy"
                    )
        converted = {id(inner) for each in self.modules.values() for inner in each.modules()}
        for path, module in model.named_modules():
            for name, parameter in module._parameters.items():
                if parameter is None or id(module) in converted:
                    continue
                if weight := self.weights.get(id(parameter), owners.get(parameter.data_ptr())):
                    raise weight.refusal(
                        f"its weight is tied to {_joined(path, name)}, which needs all rows at "
                        "once; untie them, or convert only the other parts of the model"
                    )

    def _add(self, module: Local, path: str, initializer: Initializer | None) -> None:
        _check_plain(
            module, path, nn.Embedding if isinstance(module, nn.Embedding) else nn.EmbeddingBag
        )
        _check_options(module, path)
        name = self.prefix + path if path else self.prefix.removesuffix(".")
        new = Weight(name, path, module.weight, module.padding_idx, initializer)
        weight = self.weights.setdefault(id(module.weight), new)
        if weight.padding_idx != module.padding_idx:
            raise _refusal(
                path, f"it shares the weight of {weight.path!r}, but not its padding_idx"
            )
        if not name:
            raise _refusal(path, "it has no path to name its table by; give a prefix")
        as_name(name, f"the name of the table for {path!r}")


def collection_kind(module: nn.Module) -> type[nn.Module] | None:
    """TorchRec's class, if the module is one of its collections. Its user has imported it."""
    if torchrec := sys.modules.get("torchrec.modules.embedding_modules"):
        if isinstance(module, torchrec.EmbeddingBagCollectionInterface):
            return torchrec.EmbeddingBagCollection  # type: ignore[no-any-return]
        if isinstance(module, torchrec.EmbeddingCollectionInterface):
            return torchrec.EmbeddingCollection  # type: ignore[no-any-return]
    return None


def members_of(collection: Any) -> list[tuple[Any, Local]]:
    """Each table's config and module."""
    if hasattr(collection, "embedding_bags"):
        return [(c, collection.embedding_bags[c.name]) for c in collection.embedding_bag_configs()]
    return [(c, collection.embeddings[c.name]) for c in collection.embedding_configs()]


def _check_plain(module: nn.Module, path: str, kind: type[nn.Module]) -> None:
    if getattr(module.forward, "__func__", None) is not kind.forward:
        raise _refusal(
            path,
            f"{type(module).__name__} has a forward of its own; let it hold a plain "
            f"{kind.__name__}, and call that",
        )
    if any(getattr(module, hooks) for hooks in _HOOKS):
        raise _refusal(path, "it has hooks; remove them, and register them after convert()")


def _check_options(module: Local, path: str) -> None:
    if list(module.state_dict()) != ["weight"]:
        raise _refusal(
            path, "it has more state than a weight, such as a parametrization; remove it"
        )
    weight = module.weight
    steps_in_backward = hasattr(weight, "_optimizer_classes")  # as TorchRec marks it
    if weight._backward_hooks or weight._post_accumulate_grad_hooks or steps_in_backward:
        raise _refusal(
            path,
            "its weight has hooks, or an optimizer that steps in backward; remove them, and "
            "give convert() the optimizer",
        )
    if module.max_norm is not None:
        raise _refusal(path, "a table has no max_norm; normalize the output instead")
    if module.scale_grad_by_freq:
        raise _refusal(path, "a table has no scale_grad_by_freq; weight the loss instead")
    if weight.dtype not in DTYPES:
        raise _refusal(path, f"a table cannot store {weight.dtype}; cast the model after convert()")
    padding = module.padding_idx
    gives_padding = isinstance(module, nn.Embedding) and padding is not None and not weight.is_meta
    if gives_padding and weight[padding].any():
        raise _refusal(path, f"a table's padding reads as zeros, but row {padding} is not; zero it")


def _initializer_of(config: Any) -> Initializer | None:
    function = config.init_fn
    if isinstance(function, partial) and function.func is nn.init.uniform_ and not function.args:
        return Uniform(function.keywords.get("a", 0.0), function.keywords.get("b", 1.0))
    return None


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _refusal(path: str, reason: str) -> InvalidArgument:
    return InvalidArgument(
        f"cannot convert {f'module {path!r}' if path else 'the model'}: {reason}"
    )
