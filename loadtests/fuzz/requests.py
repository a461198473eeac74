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
from embedserve.engine.changes import Install
from embedserve.engine.ordering.sequencer import Sequencer
from embedserve.engine.store import Store
from embedserve.v1.rows_pb2 import LookupRequest, PushRequest
from embedserve.wire.messages.lookups import decode_lookup, encode_lookup, encode_replies
from embedserve.wire.messages.payload import parse
from embedserve.wire.messages.pushes import decode_push, encode_push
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
    store = Store(guarded_device())
    store.apply(Install(_CATALOG, {(1, "p"): np.ones((2, 3), np.float32)}))
    with suppress(Error):
        push = decode_push(*parse(PushRequest, data), _CATALOG.resolve)
        Sequencer(store, store.apply).submit(push)
    with suppress(Error):
        request, payload = parse(LookupRequest, data)
        reads = decode_lookup(request, payload, _CATALOG.resolve)
        results = [store.table(read.table).read(read) for read in reads]
        encode_replies(request.id, reads, results, streamed=True)
    store.check_integrity()


def seeds() -> Iterator[bytes]:
    """A sound request of each kind."""
    a, b, c = (_CATALOG.by_name[name] for name in "abc")
    keys, rows, ticket = (
        np.array([1, 1]),
        np.ones((2, 2), int),
        Ticket(bytes(16), 1, first_sent_ms=1),
    )
    for table in (a, b, c):
        for operation in (Operation.ADD, Operation.SET, Operation.MAX):
            yield encode_push(1, Push([checked_update(table, operation, keys, rows)], ticket))
        elements = checked_update(table, Operation.ADD_ELEMENTS, keys, keys, columns=keys)
        yield encode_push(1, Push([elements, checked_update(table, Operation.DELETE, keys)]))
        yield encode_lookup(1, [Read(table, keys, with_found=True)])
    yield encode_push(1, Push([checked_gradients(a, keys, rows, [0, 1, 2], keys)]))
    yield encode_push(1, Push([checked_update(a, Operation.SET_STATE, keys, np.ones((2, 5)))]))
    member = Membership(b, "g", 0, 1, "step", 0, 0)
    ticket = Ticket(bytes(16), 1, pipelined=True, first_sent_ms=1, membership=member)
    yield encode_push(1, Push([checked_update(b, Operation.TRANSFORM, keys, rows)], ticket))
    yield encode_lookup(1, [Read(_CATALOG.by_name["d"], np.arange(512) % 2, allows_places=True)])
    bags = Bags(np.array([0, 0, 2]), np.ones(2, np.float32))
    yield encode_lookup(1, [Read(a, keys, projection="p", bags=bags), Read(b, keys, bags=bags)])
    plain = {"table": {"name": "c"}, "operation": "OPERATION_SET", "keys": [1], "values": [1, 2]}
    yield PushRequest(updates=[plain]).SerializeToString()
