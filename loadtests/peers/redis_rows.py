"""Rows in Redis: 8-byte keys and raw float32 values, packed and parsed by hiredis.

A batch goes as several commands in one round trip, so that Redis works on one while the client
packs the next or parses the last.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import hiredis
import numpy as np
import torch

from embedserve.core.dtypes import Array, Keys
from loadtests.peers.pipelining import finish_all
from loadtests.peers.redis_server import RedisServer

_KEYS_PER_COMMAND = 512

# The columns are spelled out as locals, which Lua adds faster than the elements of a table.
_ADD_SCRIPT = """
local pack, read, format = struct.pack, struct.unpack, '<{floats}'
local rows, values, changed = redis.call('MGET', unpack(KEYS)), ARGV[1], {{}}
for i = 1, #KEYS do
    local {row} = read(format, rows[i])
    local {value} = read(format, values, (i - 1) * {row_bytes} + 1)
    changed[2 * i - 1], changed[2 * i] = KEYS[i], pack(format, {sums})
end
return redis.call('MSET', unpack(changed))
"""


class RedisRows:
    """Every key must have been `set`. A `send_` method returns what waits for its answer."""

    def __init__(self, server: RedisServer, dim: int, database: int = 0) -> None:
        self.server, self._dim = server, dim
        self._connection = server.connect(database)
        self._script: str | None = None

    def get(self, keys: Keys) -> Array:
        return self.send_get(keys)()

    def set(self, keys: Keys, rows: Array) -> None:
        self._send_set(keys, rows)()

    def send_get(
        self, keys: Keys, keys_per_command: int = _KEYS_PER_COMMAND
    ) -> Callable[[], Array]:
        parts = _parts(keys, keys_per_command)
        replies = self._send(("MGET", *as_bytes(keys[part])) for part in parts)

        def rows() -> Array:
            joined = bytearray().join(chain.from_iterable(replies()))
            return np.frombuffer(joined, np.float32).reshape(-1, self._dim)

        return rows

    def read_add_write(self, batches: Iterable[Keys], values: Array) -> None:
        """Safe for one writer only. A batch's reads follow the last one's writes without a wait."""
        written: Callable[[], object] = list
        for batch in batches:
            keys, sums = merged(batch, values)
            rows = self.send_get(keys)
            written()
            written = self._send_set(keys, rows() + sums)
        written()

    def add_by_script(self, batches: Iterable[Keys], values: Array, window: int) -> None:
        self._script = self._script or self.server.client.script_load(_add_script(self._dim))
        finish_all((self._send_add(*merged(keys, values)) for keys in batches), window)

    def _send_add(self, keys: Keys, sums: Array) -> Callable[[], object]:
        return self._send(
            ("EVALSHA", self._script, len(keys[part]), *as_bytes(keys[part]), sums[part].tobytes())
            for part in _parts(keys)
        )

    def _send_set(self, keys: Keys, rows: Array) -> Callable[[], object]:
        def command(part: slice) -> tuple[object, ...]:
            pairs = zip(as_bytes(keys[part]), as_bytes(rows[part]), strict=True)
            return ("MSET", *chain.from_iterable(pairs))

        return self._send(map(command, _parts(keys)))

    def _send(self, commands: Iterable[tuple[object, ...]]) -> Callable[[], list[Any]]:
        count = 0
        for command in commands:
            self._connection.send_packed_command([hiredis.pack_command(command)], False)
            count += 1
        return lambda: [self._connection.read_response() for _ in range(count)]


def _parts(keys: Keys, size: int = _KEYS_PER_COMMAND) -> Iterator[slice]:
    return (slice(at, at + size) for at in range(0, len(keys), size))


def as_bytes(items: Array) -> list[bytes]:
    """One for each key or row, without a loop in Python."""
    strings: list[bytes] = items.view(f"V{items.nbytes // len(items)}").ravel().tolist()
    return strings


def merged(keys: Keys, values: Array) -> tuple[Keys, Array]:
    """Both ways to add read all rows before they write any, so a key must come only once."""
    if len(keys) == 1:
        return keys, values
    distinct, places = np.unique(keys, return_inverse=True)
    sums = torch.zeros(len(distinct), values.shape[1])
    return distinct, sums.index_add_(0, torch.from_numpy(places), torch.from_numpy(values)).numpy()


def _add_script(dim: int) -> str:
    def each(term: str) -> str:
        return ", ".join(term.format(column) for column in range(dim))

    terms = {"row": each("r{0}"), "value": each("v{0}"), "sums": each("r{0} + v{0}")}
    return _ADD_SCRIPT.format(floats="f" * dim, row_bytes=4 * dim, **terms)
