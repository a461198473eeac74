"""A request for one page of a scan, and that page."""

from typing import NamedTuple

from embedserve.core.definition import TableRef
from embedserve.core.dtypes import Array, Keys


class ScanCursor(NamedTuple):
    """Where a scan has got to. `scan` is 0 until it has begun on `shard`.

    `basis` is a hash of the table's versions when the first shard was read. Every later shard must
    have the same.
    """

    shard: int = 0
    scan: int = 0
    page: int = 0
    basis: int = 0


class ScanRequest(NamedTuple):
    table: TableRef
    projection: str
    with_state: bool
    cursor: ScanCursor
    abandon: bool
    scan_id: int = 0  # the caller's choice for `cursor.scan`


class Page(NamedTuple):
    """`keys` is (n,), and `rows` and `state` are (n, width). `next` is None on the last page."""

    next: ScanCursor | None = None
    keys: Keys | None = None
    rows: Array | None = None
    state: Array | None = None
