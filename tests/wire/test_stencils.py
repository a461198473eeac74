"""Messages that are written and read through a stencil, held to protobuf's own reading of them."""

from dataclasses import replace

import numpy as np
import pytest

from embedserve import SGD, Error
from embedserve.core.definition import define_table
from embedserve.core.reads import Read
from embedserve.core.tickets import Push, Ticket
from embedserve.core.updates import Operation, Update
from embedserve.v1 import rows_pb2
from embedserve.wire.messages import lookups, pushes, replies
from embedserve.wire.messages.payload import parse, split
from embedserve.wire.messages.replies import encode_id

TABLES = [replace(define_table(f"t{n}", 3, optimizer=SGD(1)), id=n + 1) for n in range(9)]
ROUNDS = 4  # the first message of a stencil is parsed whole, and teaches it


def resolve(ref):
    return TABLES[ref.id - 1]


def some_keys(random):
    return random.integers(-(2**62), 2**62, random.choice([0, 1, 7, 900]))


def some_push(random):
    updates = []
    for table in TABLES:
        keys, lr = some_keys(random), random.random() if table.id % 3 else None
        values = random.random((len(keys), 3), np.float32)
        updates.append(Update(table, Operation.GRADIENTS, keys, values, lr=lr))
    return Push(updates, Ticket(b"w" * 16, int(random.integers(1, 2**40)), first_sent_ms=1))


def plain(push):
    updates = [
        (u.table, u.operation, u.keys.tolist(), u.values.tolist(), u.lr) for u in push.updates
    ]
    return updates, push.ticket


def outcome(parse_push, data):
    try:
        fields, payload = parse_push(data)
        return plain(pushes.decode_push(fields, payload, resolve)), fields.id, fields.tensor_bytes
    except (Error, AttributeError, IndexError) as error:  # the last two are this file's own
        return type(error)


def by_protobuf(data):
    request, payload = parse(rows_pb2.PushRequest, data)
    return pushes.push_fields(request), payload


def test_pushes():
    random = np.random.default_rng(0)
    for _ in range(ROUNDS):
        push = some_push(random)
        data = b"".join([*pushes.encode_push(push, 5), encode_id(7)])
        assert outcome(pushes.parse_push, data) == outcome(by_protobuf, data)
        assert outcome(pushes.parse_push, data)[:2] == (plain(push), 7)
        assert pushes._known_stencils.read(split(data)[1])


def test_a_push_with_any_byte_changed_or_more_fields_is_read_as_protobuf_reads_it():
    push = some_push(np.random.default_rng(0))
    push.updates[:] = [update.take(np.arange(min(1, len(update.keys)))) for update in push.updates]
    data = b"".join(pushes.encode_push(push))
    assert outcome(pushes.parse_push, data)[0] == plain(push)
    more = [{"payload": bytes(400)}, {"updates": [{"table": {"id": 1}, "operation": 1}]}]
    variants = [data + rows_pb2.PushRequest(**fields).SerializeToString() for fields in more]
    for at in range(len(data) - len(split(data)[1]), len(data)):
        variants += [data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :] for bit in (1, 128)]
    for variant in variants:
        assert outcome(pushes.parse_push, variant) == outcome(by_protobuf, variant)


@pytest.mark.parametrize("missing", ["initial", "zeros"])
def test_lookups_and_their_replies(missing):
    random = np.random.default_rng(0)
    for _ in range(ROUNDS):
        reads = [Read(table, some_keys(random), missing) for table in TABLES]
        data = b"".join([*lookups.encode_lookup(reads, 5, 0.5), encode_id(7)])
        fields, payload = lookups.parse_lookup(data)
        assert fields == lookups.lookup_fields(parse(rows_pb2.LookupRequest, data)[0])
        assert (fields.id, fields.timeout_ms, fields.max_staleness_s) == (7, 5, 0.5)
        for read, got in zip(reads, lookups.decode_lookup(fields, payload, resolve), strict=True):
            assert (got.keys.tolist(), got.missing) == (read.keys.tolist(), missing)
        assert lookups._known_stencils.read(split(data)[1])

        rows = [random.random((read.row_count, 3), np.float32) for read in reads]
        before, after = replies.around_rows(7, reads)
        data = b"".join([before, *rows, after])
        stock = rows_pb2.LookupResponse.FromString(data)
        results = replies.decode_results(reads, *replies.parse_reply(data))
        for own, result, message in zip(rows, results, stock.results, strict=True):
            packed = message.packed_rows
            sent = stock.payload[packed.offset :][: packed.length]
            assert own.tobytes() == result.rows.tobytes() == sent
        assert stock.id == 7
        assert replies._known_stencils.read(after)
