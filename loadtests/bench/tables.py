"""Many tables, read or pushed to in one call.

A request is one array of keys, table after table. Each table has its own range of keys, which is
the prefix that Redis needs, and lets one reference serve all.
"""

import numpy as np

from embedserve import Client
from embedserve.core.dtypes import Array, Keys
from loadtests.bench.bench import DIM
from loadtests.bench.reference import Reference
from loadtests.bench.subject import fill

TABLES, KEYS_PER_TABLE = 26, 33
KEYS_PER_CALL = TABLES * KEYS_PER_TABLE


class Tables:
    """`TABLES` filled tables that divide `key_count` keys. A call goes to the first `used`."""

    def __init__(self, client: Client, key_count: int) -> None:
        self._client, self.reference = client, Reference(key_count, DIM)
        self._height = key_count // TABLES
        self._names = [f"table-{number}" for number in range(TABLES)]
        for number, name in enumerate(self._names):
            keys = range(number * self._height, (number + 1) * self._height)
            fill(client.create_table(name, DIM), self.reference, keys, DIM)

    def requests(self, batches: Keys, used: int) -> Keys:
        """Moves an equal share of each batch's keys into each table's range."""
        starts = np.repeat(self._height * np.arange(used), batches.shape[1] // used)
        requests: Keys = starts + batches % self._height
        return requests

    def get(self, used: int, request: Keys) -> dict[str, Array]:
        shares = request.reshape(used, -1)
        keys = dict(zip(self._names[:used], shares, strict=True))
        rows: dict[str, Array] = self._client.get_many(keys)
        return rows

    def add(self, used: int, request: Keys, values: Array) -> None:
        shares = zip(request.reshape(used, -1), values.reshape(used, -1, DIM), strict=True)
        self._client.push_many(dict(zip(self._names[:used], shares, strict=True)))

    def check(self, request: Keys, rows: dict[str, Array]) -> None:
        in_order = [rows[name] for name in self._names[: len(rows)]]
        self.reference.check(request, np.concatenate(in_order))

    def close(self) -> None:
        for name in self._names:
            self._client.drop_table(name)
