"""Redis as it is commonly used, for comparison: redis-py's own calls, one command a batch."""

import numpy as np

from embedserve.core.dtypes import Array, Keys
from loadtests.peers.redis_rows import as_bytes, merged
from loadtests.peers.redis_server import RedisServer


def get(server: RedisServer, keys: Keys) -> Array:
    joined = b"".join(server.client.mget(as_bytes(keys)))
    return np.frombuffer(joined, np.float32).reshape(len(keys), -1)


def read_add_write(server: RedisServer, batches: Keys, values: Array) -> None:
    for batch in batches:
        keys, sums = merged(batch, values)
        rows = get(server, keys) + sums
        server.client.mset(dict(zip(as_bytes(keys), as_bytes(rows), strict=True)))
