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

    def read(self, read: Read) -> None:
        """One batch was read."""
