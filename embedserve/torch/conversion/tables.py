"""Gives each weight its table: the one that has its name, or a new one with its rows."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import torch.distributed

from embedserve import Client, Error, InvalidArgument, NotFound, Table
from embedserve.core.deadline import Deadline
from embedserve.core.definition import Rounding, define_table
from embedserve.core.initializers import seed_from_name
from embedserve.core.limits import PART_BYTES
from embedserve.torch.conversion.survey import DTYPES, Weight
from embedserve.torch.job import Job
from embedserve.torch.training.checkpoints import WAIT_S, wait_until
from embedserve.torch.training.place import is_distributed


def existing_table(client: Client, weight: Weight, settings: Mapping[str, Any]) -> Table | None:
    """It keeps its rows and its settings, but must be able to stand in for the weight."""
    try:
        table = client.table(weight.name)
    except NotFound:
        return None
    present, (row_count, dim) = table.definition, weight.tensor.shape
    if present.dim != dim or (present.key_limit or row_count) < row_count:
        raise weight.refusal(
            f"it has {row_count} rows of dim {dim}, but {present} exists with key_limit "
            f"{present.key_limit} and dim {present.dim}; drop that, or give another prefix"
        )
    if present.padding_key not in (None, weight.padding_idx):
        raise weight.refusal(
            f"its padding_idx is {weight.padding_idx}, but {present} exists with padding_key "
            f"{present.padding_key}; drop that, or give another prefix"
        )
    if present.optimizer is None and weight.tensor.requires_grad:
        raise weight.refusal(f"{present} exists without an optimizer; give it one with alter()")
    for setting, wanted in _settings_for(present.dtype, settings).items():
        if (own := getattr(present, setting)) != wanted:
            warnings.warn(
                f"{present} exists, so its {setting} stays {own}, and is not {wanted}",
                RuntimeWarning,
                stacklevel=1,
            )
    return table


def check_creatable(weight: Weight, settings: Mapping[str, Any]) -> None:
    if weight.tensor.is_meta and weight.initializer is None:
        raise weight.refusal(
            "its weight is on the meta device, and a table cannot run its init_fn; create "
            f"table {weight.name!r} first, with an initializer"
        )
    if weight.tensor.requires_grad and settings["optimizer"] is None:
        raise weight.refusal("it is not frozen, so convert() needs an optimizer")
    try:
        define_table(weight.name, weight.tensor.shape[1], **_options(weight, settings))
    except InvalidArgument as error:
        raise weight.refusal(str(error)) from None


def new_table(client: Client, job: Job, weight: Weight, settings: Mapping[str, Any]) -> Table:
    """Rank 0 fills it under another name, so that a table which exists is always whole."""
    if _rank(job):
        wait_until(
            lambda: any(table.name == weight.name for table in client.list_tables()),
            Deadline(WAIT_S),
            f"for rank 0 to create table {weight.name!r}",
        )
        return client.table(weight.name)
    tensor, staged = weight.tensor.detach(), f"{weight.name[:200]}.converting"
    client.drop_table(staged, missing_ok=True)  # a run that was killed may have left it
    table = client.create_table(staged, tensor.shape[1], **_options(weight, settings))
    try:
        step = max(1, 4 * PART_BYTES // (4 * tensor.shape[1]))
        for start in range(0, 0 if tensor.is_meta else len(tensor), step):
            rows = tensor[start : start + step]
            table.set(np.arange(start, start + len(rows)), rows)
        table.rename(weight.name)
    except Error:
        with suppress(Error):
            client.drop_table(staged)
        raise
    return table


def _options(weight: Weight, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a new table."""
    dtype = settings["dtype"] or DTYPES[weight.tensor.dtype]
    options = {"dtype": dtype, "key_limit": len(weight.tensor), "padding_key": weight.padding_idx}
    if weight.tensor.is_meta and weight.initializer:
        options["initializer"] = replace(weight.initializer, seed=seed_from_name(weight.name))
    return options | _settings_for(dtype, settings)


def _settings_for(dtype: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that were given. A rounding is meant for the model's tables of the half types."""
    given = {key: value for key, value in settings.items() if value is not None}
    if dtype == "float32" and given.get("rounding") in get_args(Rounding):
        del given["rounding"]
    return given


def _rank(job: Job) -> int:
    if job.rank is not None:
        return job.rank
    return torch.distributed.get_rank() if is_distributed() else 0
