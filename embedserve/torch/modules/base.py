"""What `Embedding` and `EmbeddingBag` have in common."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from embedserve import FailedPrecondition, InvalidArgument, Table
from embedserve.core.dtypes import Array, Keys, Positions
from embedserve.core.inputs import as_keys
from embedserve.core.scalars import as_integer
from embedserve.torch.job import Job
from embedserve.torch.modules import tracing
from embedserve.torch.modules.reader import Reader, Request
from embedserve.torch.training.backward import watched
from embedserve.torch.training.other_optimizers import mark_placeholder, report_steps_to
from embedserve.torch.training.placeholders import is_inside, new_placeholder

_WEIGHT = "read rows with table.get(keys), and write them with table.set(keys, rows)"
# What torch's modules have and these lack, and what to do instead.
_ABSENT = {
    "weight": _WEIGHT,
    "reset_parameters": "give the table an initializer, and delete the rows that are to start anew",
    "max_norm": "normalize the output",
    "scale_grad_by_freq": "weight the loss",
}


class TableModule(torch.nn.Module):
    """The rows and their optimizer are the table's.

    Its `placeholder` stands for them in autograd, and is never saved. It is among
    `model.parameters()` in a converted model, in a collection, and once the job has an
    `optimizer()`. Until then only `requires_grad_` finds it: scripts that build these modules
    themselves may count on their having no parameters, if only to load an optimizer's state.
    """

    placeholder: Parameter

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
        _check_arguments(table, job, dtype)
        self.job = job or Job()
        self.table = table = self.job._attach_to(table)
        self.num_embeddings, self.embedding_dim = table.definition.key_limit, table.dim
        self.padding_idx, self._other_padding = _padding_keys(table, padding_idx)
        self.dtype = dtype
        vars(self)["placeholder"] = new_placeholder(not freeze)
        self._table_name = table.name  # as the job knows it, also after a rename
        self._reader = Reader(self.job)
        self._register()
        if self.job._optimizer:
            self._show_placeholder()
        if not freeze:
            self._prepare_to_learn()

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.table.name!r}, {self.embedding_dim}{padding}"

    def named_modules(
        self,
        memo: set[torch.nn.Module] | None = None,
        prefix: str = "",
        remove_duplicate: bool = True,
    ) -> Iterator[tuple[str, torch.nn.Module]]:
        yield from super().named_modules(memo, prefix, remove_duplicate)
        if "placeholder" not in self._parameters and is_inside("Module.requires_grad_"):
            yield f"{prefix}.placeholder", torch.nn.ParameterList([self.placeholder])

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        # DistributedDataParallel asks without `recurse`, and would then wait in every pass for
        # the gradient of a placeholder that the batch may not have used. But where
        # torch.distributed.checkpoint names an optimizer's parameters, it must find them all.
        every = super().named_parameters(prefix, recurse, remove_duplicate)
        is_listed = recurse or is_inside("_verify_options")
        return (pair for pair in every if is_listed or pair[1] is not self.placeholder)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name not in _ABSENT:
                raise
        raise AttributeError(f"{self} has no {name}: {_ABSENT[name]}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _ABSENT and type(self).__module__.startswith(__package__):  # not a subclass
            raise AttributeError(f"{self} takes no {name}: {_ABSENT[name]}")
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy reads and trains the same table."""
        if self.placeholder.requires_grad and id(self.job) not in memo:
            memo[id(self.job)] = self.job  # so that a model's other modules do not warn too
            warnings.warn(
                f"a copy of {self} shares its table, so it neither keeps nor averages the rows: "
                "keep them with job.checkpoint()",
                RuntimeWarning,
                stacklevel=1,
            )
        copy = memo[id(self)] = type(self).__new__(type(self))
        memo[id(self.table)] = self.table
        vars(copy).update(deepcopy(super().__getstate__() | {"_hooked": None}, memo))  # type: ignore[no-untyped-call]
        copy._register()
        return copy

    def __getstate__(self) -> NoReturn:
        raise FailedPrecondition(
            f"{self} holds connections, and cannot be pickled: save the model's state_dict(), "
            "and the rows with job.checkpoint()"
        )

    def __prepare_scriptable__(self) -> NoReturn:
        tracing.refuse("torch.jit.script")

    def _replicate_for_data_parallel(self) -> Any:
        if "placeholder" in self._parameters:  # its copies would never tell of their gradients
            raise FailedPrecondition(
                f"DataParallel cannot copy {self}: use DistributedDataParallel"
            )
        return super()._replicate_for_data_parallel()  # type: ignore[no-untyped-call]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """As `to`, `half` and the like ask. The type is the output's; the rows keep theirs."""
        self.dtype = fn(self.placeholder.new_empty(0, dtype=self.dtype)).dtype
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(f"{prefix}placeholder", None)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        # With strict=False, torch would not say a word.
        if f"{prefix}weight" in state_dict and not hasattr(self, "weight"):
            warnings.warn(
                f"{self} does not load {prefix}weight: load it before convert(), or {_WEIGHT}",
                RuntimeWarning,
                stacklevel=1,
            )
        if "placeholder" in self._parameters:
            state_dict = {**state_dict, f"{prefix}placeholder": self.placeholder}
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _register(self) -> None:
        self._number = tracing.register(self)
        self._hooked: tuple[Tensor] | None = None  # in a tuple, or torch would take it for its own
        self.job._modules.add(self)

    def _show_placeholder(self, other: Parameter | None = None) -> None:
        """Make it a parameter, or take an `other` one in its place."""
        self.placeholder = self.placeholder if other is None else other
        report_steps_to(self.job._watch)

    def _learns(self) -> bool:
        """In `eval()` it does only under `job.optimizer()`, where backward pushes nothing."""
        placeholder, job = self._placeholder(), self.job
        if not (placeholder.requires_grad and torch.is_grad_enabled()):
            return False
        return self.training or (job._optimizer is not None and not job._pusher.is_closed)

    def _placeholder(self) -> Tensor:
        """Several times as fast as the attribute of a parameter."""
        shown = self._parameters.get("placeholder")
        return self.placeholder if shown is None else shown

    def _prepare_to_learn(self) -> Tensor:
        """Returns the placeholder. The module may have been frozen until now, or given another."""
        placeholder = self._placeholder()
        if not (self._hooked and self._hooked[0] is placeholder):
            if not self.table.definition.optimizer:
                raise InvalidArgument(
                    f"{self.table.definition} was created without an optimizer: give it one, or "
                    "pass freeze=True"
                )
            self.job.enrol(self.table, self._table_name)
            self.job._uses.watch(self._table_name, placeholder)
            mark_placeholder(placeholder)
            self._hooked = (placeholder,)
        return placeholder

    def _check_still_fits(self) -> None:
        """A publish may have given the table other settings than the module was built with."""
        table = self.table.definition
        if table.dim != self.embedding_dim:
            raise FailedPrecondition(f"{table} now has dim {table.dim}: build {self} again")
        if self._must_know_padding and table.padding_key not in (None, *self._paddings):
            raise FailedPrecondition(
                f"{table} now has padding_key {table.padding_key}: build {self} again"
            )

    @property
    def _must_know_padding(self) -> bool:
        """Whether a row of zeros in place of the padding would change its result."""
        return False

    def _keys(self, input: Tensor) -> Keys:
        """A copy, since the caller may refill `input` before backward."""
        if not isinstance(input, Tensor):
            raise InvalidArgument(f"{self}: input must be a tensor; got {type(input).__name__}")
        return np.array(as_keys(self.table.definition, input))

    @property
    def _paddings(self) -> list[int]:
        return [key for key in (self.padding_idx, self._other_padding) if key is not None]

    def _kept(self, keys: Keys) -> Positions | None:
        """Where the flat `keys` are not padding, or None if the module has no padding."""
        paddings = self._paddings
        return np.flatnonzero((keys != paddings[0]) & (keys != paddings[-1])) if paddings else None

    def _rows_request(self, keys: Keys) -> tuple[Request, Positions | None]:
        kept = self._kept(keys)
        return Request([self], keys if kept is None else keys[kept]), kept

    def _read(self, request: Request) -> Tensor:
        return read(self._reader, [request])[0]

    # For `torch.compile`.

    def _traced_rows(self, input: Tensor) -> Tensor:
        placeholder = self.placeholder if self._learns() else None
        return tracing.read(placeholder, input.reshape(-1), self._number, self.embedding_dim)  # type: ignore[no-any-return]

    def _rows_for_operator(self, input: Tensor, *, learns: bool) -> Tensor:
        if learns:
            self._prepare_to_learn()
            self.job.receiver(self._table_name)  # which refuses now if it would in backward
        request, kept = self._rows_request(self._keys(input))
        rows = torch.from_numpy(self._reader.read([request])[0])
        return with_zeros(rows, kept, len(input)).to(input.device)

    def _receive_from_operator(self, input: Tensor, gradient: Tensor) -> None:
        request, kept = self._rows_request(self._keys(input))
        values = gradient.contiguous().numpy(force=True)
        gradients = request.gradients(values if kept is None else values[kept])
        self.job.receiver(self._table_name)(*gradients)


def read(reader: Reader, requests: Sequence[Request]) -> list[Tensor]:
    """Each one's result, on the CPU. The gradients of the modules that learn go to their job."""
    return list(map(_with_gradient, requests, reader.read(requests)))


def with_zeros(rows: Tensor, kept: Positions | None, count: int) -> Tensor:
    """The `kept` ones of `count` rows are given, and the others are zeros."""
    if kept is None or len(kept) == count:
        return rows
    return rows.new_zeros(count, rows.shape[1]).index_copy(0, torch.from_numpy(kept), rows)


def _with_gradient(request: Request, result: Array) -> Tensor:
    learning = {at: module for at, module in enumerate(request.modules) if module._learns()}
    if not learning:
        return torch.from_numpy(result)
    placeholders = [module._prepare_to_learn() for module in learning.values()]
    receive = request.modules[0].job.receiver(*[each._table_name for each in learning.values()])

    def on_gradient(of_result: Array) -> None:
        gradients = request.gradients(of_result)
        receive(*[gradients[at] for at in learning])

    return watched(result, placeholders, on_gradient)


def _check_arguments(table: Table, job: Job | None, dtype: torch.dtype) -> None:
    if not isinstance(table, Table):
        raise InvalidArgument(f"expected a table, as Client.table() returns; got {table!r}")
    if not isinstance(job, Job | None):
        raise InvalidArgument(f"{table.definition}: job must be a Job; got {job!r}")
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise InvalidArgument(f"{table.definition}: dtype must be a torch float; got {dtype!r}")
    if table.dtype == "int32":
        raise InvalidArgument(f"{table.definition}: an int32 table cannot be an embedding")


def _padding_keys(table: Table, padding_idx: int | None) -> tuple[int | None, int | None]:
    """The module's `padding_idx`, and a second key to leave out."""
    own = table.definition.padding_key
    given = own if padding_idx is None else _as_key(table, padding_idx)
    if own is None or own == given:
        return given, None
    warnings.warn(
        f"{table.definition} has padding_key {own}, but padding_idx is {given}. This module leaves "
        f"out both; the table's other readers leave out only {own}",
        RuntimeWarning,
        stacklevel=3,
    )
    return own, given


def _as_key(table: Table, padding_idx: int) -> int:
    what, limit = f"{table.definition}: padding_idx", table.definition.key_limit
    if limit is None:
        return int(as_keys(table.definition, as_integer(padding_idx, what, -(2**63), 2**64 - 1)))
    return as_integer(padding_idx, what, -limit, limit - 1) % limit  # from the end, as in torch
