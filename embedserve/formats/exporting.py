"""A table into a file, which appears whole or not at all."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from embedserve import (
    AlreadyExists,
    Error,
    FailedPrecondition,
    InvalidArgument,
    Table,
    TableDefinition,
)
from embedserve.core.dtypes import Array
from embedserve.core.installation import advising_to_install
from embedserve.formats.source import Format, Progress, Target, codec, format_of, naming


@dataclass(frozen=True)
class Exported:
    """`digest` is that of the rows in the file, and of their `state` if it has any."""

    table: str
    path: str
    rows: int
    size_bytes: int
    digest: str
    state: bool


@advising_to_install("an export")
def export_table(
    table: Table,
    path: str | os.PathLike[str],
    *,
    format: Format | None = None,
    projection: str | None = None,
    state: bool = False,
    overwrite: bool = False,
    progress: Progress = lambda phase, done: None,
) -> Exported:
    """Write the rows, or their `projection`, taking each shard at one moment."""
    path = Path(path)
    with naming(path):
        format = format_of(path, format)
        if format == "torch":
            raise InvalidArgument("torch files are only imported; torch reads .safetensors")
    if state and projection is not None:
        raise InvalidArgument("a projection has no optimizer state")
    definition = _definition(table.describe(), projection)
    state = state and definition.state_dim > 0
    expected, rows, digest = table.count(), 0, 0

    def pages() -> Iterator[tuple[Array, ...]]:
        from embedserve.engine.table.digest import digest_rows  # loads Numba and torch

        nonlocal rows, digest
        for page in table.scan(projection=projection, state=state):
            if page[1].shape[1] != definition.dim:
                raise FailedPrecondition(f"projection {projection!r} was replaced; export it again")
            rows, digest = rows + len(page[0]), (digest + digest_rows(*page)) % 2**128
            yield page
            progress("exporting", rows / max(rows, expected))

    with _new_file(path, overwrite) as file:
        codec(format).write(Target(file, path, definition, state), pages())
        size_bytes = file.seek(0, os.SEEK_END)
    return Exported(table.name, str(path), rows, size_bytes, f"{digest:032x}", state)


def _definition(table: TableDefinition, projection: str | None) -> TableDefinition:
    """Projected rows make a plain table: the initializer and optimizer are not theirs."""
    if projection is None:
        return table
    dim = table.projection(projection).dim
    plain = table.name, dim, table.dtype, table.key_limit, None, table.deterministic
    return TableDefinition(*plain, padding_key=table.padding_key)


@contextmanager
def _new_file(path: Path, overwrite: bool) -> Iterator[BinaryIO]:
    partial = path.parent / f".embedserve-{secrets.token_hex(6)}.partial"
    try:
        if path.exists() and not path.is_file():
            raise InvalidArgument(f"{path} is not a regular file")
        if os.path.lexists(path) and not overwrite:
            raise FileExistsError
        with partial.open("xb") as file:
            try:
                yield file
                file.flush()
                os.fsync(file.fileno())
                _publish(partial, path, overwrite)
            finally:
                partial.unlink(missing_ok=True)
    except Error:  # DeadlineExceeded is an OSError too
        raise
    except FileExistsError:
        raise AlreadyExists(f"{path} already exists; give --overwrite to replace it") from None
    except OSError as error:
        raise FailedPrecondition(f"cannot write {path}: {error.strerror or error}") from None


def _publish(partial: Path, path: Path, overwrite: bool) -> None:
    if not overwrite:
        try:
            os.link(partial, path)  # unlike a rename, it spares a file that came meanwhile
            return
        except OSError as error:
            if error.errno == errno.EEXIST or os.path.lexists(path):
                raise FileExistsError from None
    partial.replace(path)  # also where the file system has no links
