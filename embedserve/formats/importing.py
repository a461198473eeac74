"""Files into a table: check them all, then load them."""

import secrets
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

from embedserve import (
    AlreadyExists,
    Client,
    DataLoss,
    Error,
    InvalidArgument,
    NotFound,
    Table,
)
from embedserve.client.advice import RoundingWarning
from embedserve.core.catalog import differences
from embedserve.core.definition import define_table
from embedserve.core.dtypes import dtype_name
from embedserve.core.installation import advising_to_install
from embedserve.formats.metadata import settings_of
from embedserve.formats.non_finite import set_rows
from embedserve.formats.source import Progress, Reading, naming
from embedserve.formats.summary import FileSummary

if TYPE_CHECKING:
    from embedserve.formats.files import File

ImportMode: TypeAlias = Literal["create", "merge", "replace"]
Paths: TypeAlias = str | PathLike[str] | Iterable[str | PathLike[str]]


@dataclass(frozen=True)
class Imported:
    """`table_rows` and `digest` are of the whole table; the digest covers `state` if any came."""

    table: str
    rows: int
    table_rows: int
    digest: str
    state: bool
    skipped_rows: int = 0
    files: tuple[FileSummary, ...] = field(default=(), compare=False)


class ImportPlan:
    """An import whose files have been checked, and which has written nothing yet.

    `files` says what it takes from each. The arguments are those of `import_table`.
    """

    @advising_to_install("an import")
    def __init__(
        self,
        client: Client,
        name: str,
        paths: Paths,
        mode: ImportMode = "create",
        *,
        dtype: Any = None,
        reading: Reading | None = None,
        expect_digest: str | None = None,
        allow_empty: bool = False,
        progress: Progress = lambda phase, done: None,
    ) -> None:
        from embedserve.formats.batches import Inputs  # loads Arrow
        from embedserve.formats.doubts import check_not_quantized

        if mode not in get_args(ImportMode):
            raise InvalidArgument(f"mode must be create, merge or replace; got {mode!r}")
        if mode == "merge" and expect_digest is not None:
            raise InvalidArgument("a merge cannot be taken back, so it takes no digest to expect")
        self._client, self._name, self._mode, self._digest = client, name, mode, expect_digest
        self._present = _present(client, name, mode)
        paths = [paths] if isinstance(paths, str | PathLike) else paths
        self._inputs = Inputs([Path(path) for path in paths], reading or Reading())
        files = self._inputs.files
        for file in files if dtype is None else ():
            check_not_quantized(file)
        self._settings = _settings(files, self._present, dtype)
        with naming(files[0].path):
            given = {key: value for key, value in self._settings.items() if value is not None}
            self._definition = define_table(name, **given)
        self.files = tuple(self._inputs.check(self._definition, partial(progress, "checking")))
        self.rows = sum(file.rows for file in self.files)
        self.skipped_rows = sum(file.skipped_rows for file in self.files)
        if not self.rows and self.skipped_rows:
            raise InvalidArgument("every id is text; give --hash-keys instead of --skip-text-keys")
        is_emptying = mode == "replace" and not self.rows and not allow_empty
        if is_emptying and self._present and self._present.count():
            raise InvalidArgument(
                f"{files[0].path}: it has no rows, as after a failed export, and would empty "
                f"{self._definition}; give --allow-empty if that is meant"
            )

    def run(self, progress: Progress = lambda phase, done: None) -> Imported:
        if self._present and self._mode == "merge":
            return self._fill(self._present, progress)
        with _staging_table(self._client, self._settings) as staging:
            imported = self._fill(staging, progress)
            if self._digest is not None and self._digest.lower() != imported.digest:
                raise DataLoss(
                    f"nothing was imported: the digest is {imported.digest}, not {self._digest}"
                )
            staging.rename(self._name, replace=self._mode == "replace")
        return imported

    def _fill(self, table: Table, progress: Progress) -> Imported:
        has_state = any(file.state_dim for file in self._inputs.files)
        loading = self._inputs.batches(self._definition, partial(progress, "importing"))
        sent, is_whole = 0, False
        try:
            with table.writer() as writer:
                for keys, rows, state in loading:
                    sent += len(keys)
                    set_rows(writer, keys, rows)
                    if state is not None:
                        writer.set_state(keys, state)
            is_whole = True
            totals = table.count(), table.digest(state=has_state)
        except BaseException as failure:
            if self._mode == "merge":
                failure.add_note(self._what_a_merge_left(sent, is_whole))
            raise
        return Imported(self._name, self.rows, *totals, has_state, self.skipped_rows, self.files)

    def _what_a_merge_left(self, sent: int, is_whole: bool) -> str:
        if is_whole:
            return f"the merge itself is complete: {self._definition} has all {self.rows:,} rows"
        return (
            f"{self._definition} may have some of the rows: at most the first {sent:,} of "
            f"{self.rows:,}, and its other rows are as they were; run the same import again to "
            "finish the merge"
        )


def import_table(
    client: Client,
    name: str,
    paths: Paths,
    mode: ImportMode = "create",
    *,
    dtype: Any = None,
    reading: Reading | None = None,
    expect_digest: str | None = None,
    allow_empty: bool = False,
    progress: Progress = lambda phase, done: None,
) -> Imported:
    """Set the rows of files or folders, in order, once all of them have been checked.

    "create" and "replace" fill a table of their own, which takes the name when it is whole and has
    any digest expected. "merge" writes into the live table. Only with `allow_empty` does "replace"
    empty a table.
    """
    plan = ImportPlan(
        client,
        name,
        paths,
        mode,
        dtype=dtype,
        reading=reading,
        expect_digest=expect_digest,
        allow_empty=allow_empty,
        progress=progress,
    )
    return plan.run(progress)


def _present(client: Client, name: str, mode: ImportMode) -> Table | None:
    with suppress(*([] if mode == "merge" else [NotFound])):
        table = client.table(name)
        if mode == "create":
            raise AlreadyExists(f"{table.definition} already exists; give --mode merge or replace")
        return table
    return None


def _settings(files: list["File"], present: Table | None, dtype: Any) -> dict[str, Any]:
    """The present table's, else those that the files carry, else what suits their rows."""
    dtype = None if dtype is None else dtype_name(dtype)
    if present:
        if dtype not in (None, present.dtype):
            raise InvalidArgument(f"{present.definition} is {present.dtype}, and keeps its type")
        return settings_of(present.definition)
    carried = [(file.path, file.source.definition) for file in files if file.source.definition]
    for path, definition in carried[1:]:
        if departures := differences(definition, carried[0][1]):
            raise InvalidArgument(f"{path}: unlike in {carried[0][0]}, {'; '.join(departures)}")
    if not files[0].dim:
        raise InvalidArgument(f"{files[0].path}: it has no row to show the dim of a new table")
    dtypes = sorted({file.dtype for file in files})
    if dtype is None and len(dtypes) > 1:
        raise InvalidArgument(f"the files hold {' and '.join(dtypes)}; choose with --dtype")
    shape = {"dim": files[0].dim, "dtype": dtype or dtypes[0]}
    settings = (settings_of(carried[0][1]) if carried else {}) | shape
    if settings["dtype"] == "float32":  # its rows may have been of half precision
        settings.pop("rounding", None)
    return settings


@contextmanager
def _staging_table(client: Client, settings: dict[str, Any]) -> Iterator[Table]:
    name = f"import-{secrets.token_hex(6)}"
    try:
        with warnings.catch_warnings(action="ignore", category=RoundingWarning):  # no step follows
            staging = client.create_table(name, **settings)
        yield staging
    except BaseException as failure:
        try:
            client.drop_table(name, missing_ok=True)
        except Error:
            failure.add_note(f"the staging table {name!r} may be left behind")
        raise
