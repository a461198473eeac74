"""Which files an import reads, and in what order: a folder stands for the parts inside it."""

import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from embedserve import InvalidArgument
from embedserve.formats.source import naming

# What Spark, Hadoop and Dask write beside the parts.
_MARKER = re.compile(r"_SUCCESS|_(common_)?metadata|_(started|committed)_\d+|\..*\.crc")
_TABLE_LOGS = ("_delta_log", ".hoodie", "_spark_metadata")


def find_parts(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        _refuse_unreadable(path)
        if path.is_dir():
            with naming(path):
                inside = [each for each in path.iterdir() if not each.name.startswith(("_", "."))]
            yield from find_parts(sorted(inside, key=natural_order))
        elif not _MARKER.fullmatch(path.name):
            yield path


def natural_order(path: Path) -> list[int | str]:
    """Puts part-2 before part-10."""
    pieces = re.split(r"([0-9]+)", str(path))
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)]


def _refuse_unreadable(path: Path) -> None:
    if shard := (path if path.suffix == ".distcp" else next(path.glob("*.distcp"), None)):
        folder = shlex.quote(str(shard.parent))
        raise InvalidArgument(
            f"{folder} is a torch.distributed.checkpoint; convert it with `python -m "
            f"torch.distributed.checkpoint.format_utils dcp_to_torch {folder} model.pt`, "
            "and import model.pt"
        )
    if path.name == "_temporary" or (path / "_temporary").is_dir():
        raise InvalidArgument(
            f"{path}: '_temporary' shows that the job has not written all parts; "
            "import it once the job has succeeded"
        )
    for log in _TABLE_LOGS:
        if path.name == log or (path / log).is_dir():
            raise InvalidArgument(
                f"{path}: only {log!r} knows which parts are current; "
                "read the table with its own library, and save it as plain Parquet"
            )
