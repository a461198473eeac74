"""What tables tell whoever measures them."""

from embedserve.core.definition import TableDefinition
from embedserve.core.reads import Read
from embedserve.core.updates import Update


class Meter:
    """Ignores everything. The server's metrics override it."""

    def kernel(self, operator: str, table: TableDefinition, seconds: float) -> None:
        """One kernel ran."""

    def pushed(self, update: Update, distinct_keys: int, overflowed_rows: int) -> None:
        """One batch was applied."""

    def removed(self, update: Update, rows: int) -> None:
        """A delete or an eviction removed so many rows."""

    def unadmitted(self, update: Update, rows: int) -> None:
        """So many of a batch's updates were dropped for `min_count`."""

    def read(self, read: Read) -> None:
        """One batch was read."""
