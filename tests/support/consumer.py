import numpy as np


class Consumer:
    """Does what the manual tells a consumer of changes to do, with a dict."""

    def __init__(self):
        self.rows, self.cursor = {}, None

    def apply(self, change):
        if change.reset:
            self.rows.clear()
        for key in change.deleted.tolist():
            self.rows.pop(key, None)
        assert len(np.unique(change.keys)) == len(change.keys)
        self.rows.update(
            zip(change.keys.tolist(), map(np.ndarray.tobytes, change.rows), strict=True)
        )
        self.cursor = change.cursor

    def catch_up(self, table, **options):
        """Returns whether there was a reset, and the keys written and deleted, in order."""
        changes = list(table.changes(self.cursor, **options))
        for change in changes:
            self.apply(change)
        assert self.rows == rows_of(table, **options)
        keys, deleted = (
            sorted(key for change in changes for key in getattr(change, name).tolist())
            for name in ("keys", "deleted")
        )
        return any(change.reset for change in changes), keys, deleted


def rows_of(table, **options):
    return {
        key: row.tobytes()
        for keys, rows in table.scan(**options)
        for key, row in zip(keys.tolist(), rows, strict=True)
    }
