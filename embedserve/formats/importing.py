"""Files into a table: check them all, then load them."""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

from embedserve import (
    AlreadyExists,
    Client,
    DataLoss,
    Error,
    InvalidArgument,
    NotFound,
    Table,
    TableDefinition,
)
from embedserve.core.catalog import CHANGEABLE_SETTINGS, FIXED_SETTINGS, differences
from embedserve.core.definition import define_table
from embedserve.core.dtypes import dtype_name
from embedserve.formats.files import Batch, File, batches
from embedserve.formats.source import Progress, Reading, naming

ImportMode: TypeAlias = Literal["create", "merge", "replace"]

_SETTINGS = (*FIXED_SETTINGS, *CHANGEABLE_SETTINGS, "deterministic")


@dataclass(frozen=True)
class Imported:
    """`table_rows` and `digest` are of the whole table; the digest covers `state` if any came."""

    table: str
    rows: int
    table_rows: int
    digest: str
    state: bool


def import_table(
    client: Client,
    name: str,
    paths: str | PathLike[str] | Iterable[str | PathLike[str]],
    mode: ImportMode = "create",
    *,
    dtype: Any = None,
    reading: Reading | None = None,
    expect_digest: str | None = None,
    progress: Progress = lambda phase, done: None,
) -> Imported:
    """Set the files' rows, in order, once all of them have been checked.

    "create" and "replace" fill a table of their own, which takes the name when it is whole and has
    any digest expected. "merge" writes into the live table.
    """
    if mode not in get_args(ImportMode):
        raise InvalidArgument(f"mode must be create, merge or replace; got {mode!r}")
    if mode == "merge" and expect_digest is not None:
        raise InvalidArgument("a merge cannot be taken back, so it takes no digest to expect")
    present = _present(client, name, mode)
    paths = [paths] if isinstance(paths, str | PathLike) else paths
    files = [File(Path(path), reading or Reading()) for path in paths]
    if not files:
        raise InvalidArgument("there is no file to import")
    settings = _settings(files, present, dtype)
    with naming(files[0].path):
        definition = define_table(name, **{k: v for k, v in settings.items() if v is not None})
    for file in files:
        file.check_fits(definition)
    checking = batches(files, definition, partial(progress, "checking"))
    rows = sum(len(batch.keys) for batch in checking)

    loading = batches(files, definition, partial(progress, "importing"))
    state = any(file.source.state_dim for file in files)

    def fill(table: Table) -> Imported:
        _load(table, loading)
        return Imported(name, rows, table.count(), table.digest(state=state), state)

    if present and mode == "merge":
        with _noting_a_partial_merge(definition):
            return fill(present)
    with _staging_table(client, settings) as staging:
        imported = fill(staging)
        if expect_digest is not None and expect_digest.lower() != imported.digest:
            raise DataLoss(
                f"nothing was imported: the digest is {imported.digest}, not {expect_digest}"
            )
        staging.rename(name, replace=mode == "replace")
    return imported


def _present(client: Client, name: str, mode: ImportMode) -> Table | None:
    with suppress(*([] if mode == "merge" else [NotFound])):
        table = client.table(name)
        if mode == "create":
            raise AlreadyExists(f"{table.definition} already exists; give --mode merge or replace")
        return table
    return None


def _settings(files: list[File], present: Table | None, dtype: Any) -> dict[str, Any]:
    """The present table's, else those that the files carry, else what suits their rows."""
    dtype = None if dtype is None else dtype_name(dtype)
    if present:
        if dtype not in (None, present.dtype):
            raise InvalidArgument(f"{present.definition} is {present.dtype}, and keeps its type")
        return _settings_of(present.definition)
    carried = [(file.path, file.source.definition) for file in files if file.source.definition]
    for path, definition in carried[1:]:
        if departures := differences(definition, carried[0][1]):
            raise InvalidArgument(f"{path}: unlike in {carried[0][0]}, {'; '.join(departures)}")
    dtypes = sorted({file.source.dtype for file in files})
    if dtype is None and len(dtypes) > 1:
        raise InvalidArgument(f"the files hold {' and '.join(dtypes)}; choose with --dtype")
    shape = {"dim": files[0].source.dim, "dtype": dtype or dtypes[0]}
    return (_settings_of(carried[0][1]) if carried else {}) | shape


def _settings_of(table: TableDefinition) -> dict[str, Any]:
    return {setting: getattr(table, setting) for setting in _SETTINGS}


def _load(table: Table, loading: Iterable[Batch]) -> None:
    with table.writer() as writer:
        for keys, rows, state in loading:
            writer.set(keys, rows)
            if state is not None:
                writer.set_state(keys, state)


@contextmanager
def _staging_table(client: Client, settings: dict[str, Any]) -> Iterator[Table]:
    name = f"import-{secrets.token_hex(6)}"
    try:
        yield client.create_table(name, **settings)
    except BaseException as failure:
        try:
            client.drop_table(name, missing_ok=True)
        except Error:
            failure.add_note(f"the staging table {name!r} may be left behind")
        raise


@contextmanager
def _noting_a_partial_merge(table: TableDefinition) -> Iterator[None]:
    try:
        yield
    except BaseException as failure:
        failure.add_note(f"{table} may have some of the rows; the same import finishes the merge")
        raise
