"""Any bytes as a push or a lookup, from the decoder down to the kernels."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from embedserve import Adam, Error, Normal
from embedserve.core.bags import Bags
from embedserve.core.catalog import Catalog
from embedserve.core.definition import define_table
from embedserve.core.gradients import checked_gradients
from embedserve.core.reads import Read
from embedserve.core.tickets import Membership, Push, Ticket
from embedserve.core.updates import Operation, checked_update
from embedserve.engine.settings import EngineSettings
from embedserve.engine.shard import ShardEngine
from embedserve.v1.rows_pb2 import PushRequest
from embedserve.wire.messages.lookups import decode_lookup, encode_lookup, parse_lookup
from embedserve.wire.messages.payload import Encoded
from embedserve.wire.messages.pushes import decode_push, encode_push, parse_push
from embedserve.wire.messages.replies import encode_replies
from loadtests.fuzz.guard import guarded_device

_CATALOG = (
    Catalog()
    .create(define_table("a", 2, initializer=Normal(), optimizer=Adam(), min_count=2, max_rows=9))
    .create(define_table("b", 2, "bfloat16", deterministic=True))
    .create(define_table("c", 2, "int32", key_limit=5))
    .create(define_table("d", 8))
)
_CATALOG = _CATALOG.set_projection(_CATALOG.by_name["a"], "p", 3)


def run(data: bytes) -> None:
    """Only an `Error` may come of it, and the store must be whole afterwards."""
    engine = ShardEngine.open(EngineSettings(), guarded_device())
    engine.install(_CATALOG, {(1, "p"): np.ones((2, 3), np.float32)})
    with suppress(Error):
        engine.push(decode_push(*parse_push(data), engine.resolve))
    with suppress(Error):
        request, payload = parse_lookup(data)
        reads = decode_lookup(request, payload, engine.resolve)
        encode_replies(request.id, reads, engine.read(reads), streamed=True)
    engine.store.check_integrity()


def seeds() -> Iterator[bytes]:
    """A sound request of each kind."""
    return map(b"".join, _requests())


def _requests() -> Iterator[Encoded]:
    a, b, c = (_CATALOG.by_name[name] for name in "abc")
    keys, rows, ticket = (
        np.array([1, 1]),
        np.ones((2, 2), int),
        Ticket(bytes(16), 1, first_sent_ms=1),
    )
    for table in (a, b, c):
        for operation in (Operation.ADD, Operation.SET, Operation.MAX):
            yield encode_push(Push([checked_update(table, operation, keys, rows)], ticket))
        elements = checked_update(table, Operation.ADD_ELEMENTS, keys, keys, columns=keys)
        yield encode_push(Push([elements, checked_update(table, Operation.DELETE, keys)]))
        yield encode_lookup([Read(table, keys, with_found=True)])
    yield encode_push(Push([checked_gradients(a, keys, rows, [0, 1, 2], keys)]))
    yield encode_push(Push([checked_update(a, Operation.SET_STATE, keys, np.ones((2, 5)))]))
    member = Membership(b, "g", 0, 1, "step", 0, 0)
    ticket = Ticket(bytes(16), 1, pipelined=True, first_sent_ms=1, membership=member)
    yield encode_push(Push([checked_update(b, Operation.TRANSFORM, keys, rows)], ticket))
    yield encode_lookup([Read(_CATALOG.by_name["d"], np.arange(512) % 2, allows_places=True)])
    bags = Bags(np.array([0, 0, 2]), np.ones(2, np.float32))
    yield encode_lookup([Read(a, keys, projection="p", bags=bags), Read(b, keys, bags=bags)])
    plain = {"table": {"name": "c"}, "operation": "OPERATION_SET", "keys": [1], "values": [1, 2]}
    yield [PushRequest(updates=[plain]).SerializeToString()]
