"""Push requests."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from embedserve.core.definition import TableRef
from embedserve.core.dtypes import FLOAT32, INT32, INT64
from embedserve.core.errors import InvalidArgument, ResourceExhausted
from embedserve.core.gradients import as_rate, checked_gradients
from embedserve.core.limits import MAX_BATCHES_PER_MESSAGE, MAX_MESSAGE_BYTES, MIB
from embedserve.core.tickets import Action, Membership, Push, Ticket
from embedserve.core.updates import BY_ROW, ON_ELEMENTS, Operation, Update, checked_update
from embedserve.v1 import common_pb2, rows_pb2
from embedserve.wire.http2.frames import Buffer
from embedserve.wire.messages.definitions import Resolve, decode_ref, encode_ref
from embedserve.wire.messages.payload import (
    REMEMBERED_BATCHES,
    REMEMBERED_SHAPES,
    Encoded,
    PayloadLayout,
    parse_fields,
    split,
)
from embedserve.wire.messages.stencils import (
    FEWEST_BATCHES,
    KnownStencils,
    Stencil,
    back_to_back,
    is_stencilled,
    suits_stencil,
)
from embedserve.wire.messages.tensors import (
    BagsFields,
    TensorField,
    bags_fields,
    check_batch_count,
    decode_bags,
    decode_keys,
    decode_values,
    in_rows,
    packed_bytes,
    place_bags,
    tensor_bytes,
    tensor_field,
    unpack,
)

_TO_WIRE: dict[Operation, rows_pb2.Operation] = {
    op: getattr(rows_pb2, f"OPERATION_{op.name}") for op in Operation if op is not Operation.EVICT
}
_OPERATIONS = {wire: op for op, wire in _TO_WIRE.items()}
_GRADIENTS = Operation.GRADIENTS  # an enum's members are slow to look up
_REMEMBERED_UPDATE_BYTES = 512
_JOINED_BYTES = MIB  # to copy more would take longer than a stencil saves
_ACTIONS: dict[int, Action] = {
    rows_pb2.Membership.ACTION_JOIN: "join",
    rows_pb2.Membership.ACTION_STEP: "step",
    rows_pb2.Membership.ACTION_LEAVE: "leave",
}


class _UpdateFields(NamedTuple):
    """An `Update` message, as plain values."""

    table: TableRef
    operation: Operation | None
    keys: TensorField
    values: TensorField
    columns: TensorField | None
    bags: BagsFields | None
    alpha: float | None
    lr: float | None
    is_usual: bool  # packed keys, and a packed float32 row for each
    tensor_bytes: int
    integer_bytes: int  # of its repeated integers, which grow when they are decoded


_known_stencils = KnownStencils[Sequence[_UpdateFields]]()


class PushFields(NamedTuple):
    """A `PushRequest`, as plain values."""

    id: int
    timeout_ms: int
    updates: Sequence[Any]  # `_UpdateFields`, unless there are too many
    ticket: rows_pb2.Ticket | None
    tensor_bytes: int


def encode_push(push: Push, timeout_ms: int = 0) -> Encoded:
    """A request without an id."""
    if len(push.updates) >= FEWEST_BATCHES and (encoded := _encode_steps(push, timeout_ms)):
        return encoded
    arrays, shapes = [], []
    for update in push.updates:
        arrays.append(update.keys)
        values, value_shape = update.values if update.matrix is None else update.matrix, None
        if values is not None:
            arrays.append(values)
            value_shape = values.nbytes, values.dtype
        if update.columns is not None:
            arrays.append(update.columns)
        bag_sizes: tuple[int, ...] = ()
        if update.bags is not None:
            arrays += update.bags.arrays
            bag_sizes = update.bags.sizes_bytes
        alpha = update.alpha or str(update.alpha)  # as keys of the cache, 0.0 and -0.0 are equal
        how = update.operation, alpha, update.lr, update.columns is not None
        shapes.append((update.table.ref, len(update.keys), value_shape, bag_sizes, how))
    layout = (_known_layout if len(shapes) <= REMEMBERED_BATCHES else _layout)(timeout_ms, *shapes)
    # Two serialized messages, one after the other, parse as one with the fields of both.
    return layout.pack(arrays, _encode_ticket(push.ticket) if push.ticket else b"")


def parse_push(data: Buffer) -> tuple[PushFields, memoryview]:
    payload, fields = split(data)
    if known := _known_stencils.read(fields):
        earlier, spans, rates, tail = known
        rest = parse_fields(rows_pb2.PushRequest, tail)
        if not (rest.updates or rest.payload):
            updates = _steps_fields(earlier, spans, rates)
            size_bytes = packed_bytes(len(updates), spans)
            return push_fields(rest)._replace(updates=updates, tensor_bytes=size_bytes), payload
    request = parse_fields(rows_pb2.PushRequest, fields)
    if late := request.payload:
        payload = memoryview(late)
    parsed = push_fields(request, _remembered_update_fields)
    if is_stencilled(request, len(parsed.updates), fields) and all(
        update.is_usual for update in parsed.updates
    ):
        stencil = _stencil_of(rows_pb2.PushRequest(updates=request.updates))
        _known_stencils.learn(stencil, parsed.updates, fields)
    return parsed, payload


def push_fields(
    request: rows_pb2.PushRequest, fields_of: Callable[[Any], _UpdateFields] | None = None
) -> PushFields:
    updates: Sequence[Any] = request.updates
    size_bytes = 0
    if len(updates) <= MAX_BATCHES_PER_MESSAGE:
        # As a list, since the container's iterator ends with an exception.
        updates = list(map(fields_of or _update_fields, updates[:]))
        for fields in updates:
            size_bytes += fields.tensor_bytes
    ticket = request.ticket if request.HasField("ticket") else None
    return PushFields(request.id, request.timeout_ms, updates, ticket, size_bytes)


def decode_push(
    request: PushFields, payload: memoryview, resolve: Resolve, max_bytes: int = MAX_MESSAGE_BYTES
) -> Push:
    """The push, checked whole. Its arrays are views of the payload."""
    check_batch_count(request.updates)
    updates, size_bytes = [], 0
    for fields in request.updates:
        if size_bytes + fields.integer_bytes > max_bytes:
            raise _too_large(max_bytes)
        update = _decode_update(fields, payload, resolve)
        if fields.lr is not None:
            if update.operation is not Operation.GRADIENTS:
                raise InvalidArgument(f"{update.table}: {update.operation} takes no lr")
            update.lr = as_rate(update.table, fields.lr)
        updates.append(update)
        size_bytes += update.size_bytes
        if size_bytes > max_bytes:  # tensors may share bytes of the payload
            raise _too_large(max_bytes)
    if request.ticket is None:
        return Push(updates)
    push = Push(updates, _decode_ticket(request.ticket, resolve))
    push.check()
    return push


def _too_large(max_bytes: int) -> ResourceExhausted:
    return ResourceExhausted(
        f"a push's tensors are over the max_message_bytes of {max_bytes}; split it",
        limit="max_message_bytes",
    )


def _layout(timeout_ms: int, *shapes: Any) -> PayloadLayout:
    request, layout = rows_pb2.PushRequest(timeout_ms=timeout_ms), PayloadLayout()
    for ref, key_count, value_shape, bag_sizes, (operation, alpha, lr, has_columns) in shapes:
        message = request.updates.add(operation=_TO_WIRE[operation], lr=lr)
        encode_ref(ref, message.table)
        layout.place(8 * key_count, message.packed_keys)
        if value_shape:
            layout.place(value_shape[0], message.packed_values, value_shape[1])
        if has_columns:
            layout.place(4 * key_count, message.packed_columns)
        if bag_sizes:
            place_bags(bag_sizes, message.bags, layout)
        if alpha != 1:
            message.alpha = float(alpha)
    return layout.finish(request)


def _encode_steps(push: Push, timeout_ms: int) -> Encoded | None:
    """With a stencil, if the push is a float32 gradient for each of a few keys of each table."""
    keys, values, shapes, rates = [], [], [], []
    for update in push.updates:
        gradients = update.values
        if gradients is None or gradients.dtype != FLOAT32 or update.bags is not None:
            return None
        if update.operation is not _GRADIENTS:
            return None
        keys.append(update.keys)
        values.append(gradients)
        shapes.append((update.table.ref, update.lr is not None))
        if update.lr is not None:
            rates.append(update.lr)
    sizes = [array.nbytes for array in keys + values]  # keys first, which keeps them aligned
    if not suits_stencil(len(keys)) or sum(sizes) > _JOINED_BYTES:
        return None
    in_payload, header, tail = back_to_back(sizes, rows_pb2.PushRequest(timeout_ms=timeout_ms))
    spans, middle = in_payload.copy(), 2 * len(keys)  # each update names its keys, then its values
    spans[0::4], spans[1::4] = in_payload[0:middle:2], sizes[: len(keys)]
    spans[2::4], spans[3::4] = in_payload[middle::2], sizes[len(keys) :]
    fields = _stencil(*shapes).fill(spans, rates)
    ticket = _encode_ticket(push.ticket) if push.ticket else b""
    return [b"".join([header, *keys, *values, fields, tail, ticket])]  # type: ignore[list-item]


@lru_cache(REMEMBERED_SHAPES)
def _stencil(*shapes: tuple[TableRef, bool]) -> Stencil:
    request = rows_pb2.PushRequest()
    for ref, has_rate in shapes:
        message = request.updates.add(operation=_TO_WIRE[_GRADIENTS], lr=0 if has_rate else None)
        encode_ref(ref, message.table)
        message.packed_values.dtype = common_pb2.DATA_TYPE_FLOAT32
    return _stencil_of(request)


def _stencil_of(request: rows_pb2.PushRequest) -> Stencil:
    updates = request.updates[:]
    packed = [field for each in updates for field in (each.packed_keys, each.packed_values)]
    return Stencil(request, packed, [each for each in updates if each.HasField("lr")])


def _steps_fields(
    earlier: Sequence[_UpdateFields], spans: list[int], rates: list[float]
) -> list[_UpdateFields]:
    """Those of an `earlier` message of the same stencil, with what its holes hold now."""
    next_rate = iter(rates).__next__
    return [
        _UpdateFields(
            update.table,
            update.operation,
            TensorField(spans[at], spans[at + 1], 0, None),
            TensorField(spans[at + 2], spans[at + 3], update.values.dtype, None),
            None,
            None,
            update.alpha,
            None if update.lr is None else next_rate(),
            not spans[at + 1] % 8,
            0,  # the push's size is taken from the spans
            0,
        )
        for update, at in zip(earlier, range(0, len(spans), 4), strict=True)
    ]


def _remembered_update_fields(message: rows_pb2.Update) -> _UpdateFields:
    serialized = message.SerializeToString()
    is_small = len(serialized) <= _REMEMBERED_UPDATE_BYTES
    return _known_update_fields(serialized) if is_small else _update_fields(message)


@lru_cache(4 * REMEMBERED_SHAPES)
def _known_update_fields(serialized: bytes) -> _UpdateFields:
    return _update_fields(rows_pb2.Update.FromString(serialized))


def _update_fields(message: rows_pb2.Update) -> _UpdateFields:
    operation = _OPERATIONS.get(message.operation)
    keys = tensor_field(message.packed_keys, message.keys)
    values = tensor_field(message.packed_values, message.values)
    columns = tensor_field(message.packed_columns, message.columns)
    has_columns = operation in ON_ELEMENTS or columns.plain or columns.length
    bags = bags_fields(message.bags) if message.HasField("bags") else None
    is_unusual = keys.plain or keys.dtype or keys.length % 8 or values.plain or has_columns or bags
    return _UpdateFields(
        decode_ref(message.table),
        operation,
        keys,
        values,
        columns if has_columns else None,
        bags,
        message.alpha if message.HasField("alpha") else None,
        message.lr if message.HasField("lr") else None,
        operation in BY_ROW and values.dtype == common_pb2.DATA_TYPE_FLOAT32 and not is_unusual,
        tensor_bytes(bags, keys, values, columns),
        8 * (keys.plain_count + (bags.offsets.plain_count if bags else 0))
        + 4 * columns.plain_count,
    )


_known_layout = lru_cache(REMEMBERED_SHAPES)(_layout)


def _decode_update(fields: _UpdateFields, payload: memoryview, resolve: Resolve) -> Update:
    ref, operation, key_field, value_field, column_field, bag_fields, alpha = fields[:7]
    table = resolve(ref)
    if operation is None:
        raise InvalidArgument(f"{table}: an update needs a known operation, such as OPERATION_ADD")
    if fields.is_usual:  # then few steps will do, unless something is wrong, which the others name
        count, (offset, length, _, _) = key_field.length // 8, value_field
        end = max(key_field.offset + key_field.length, offset + length)
        if length == 4 * count * table.dim and end <= len(payload):
            keys = np.ndarray(count, INT64, payload, key_field.offset)
            rows = np.ndarray((count, table.dim), FLOAT32, payload, offset)
            if keys.flags.aligned and rows.flags.aligned:
                return checked_update(
                    table, operation, keys, rows, alpha=1 if alpha is None else alpha
                )
    keys, values = (
        decode_keys(table, payload, key_field),
        decode_values(table, payload, value_field),
    )
    if bag_fields:
        if operation is not Operation.GRADIENTS or column_field or alpha is not None:
            raise InvalidArgument(f"{table}: bags go with gradients only, without columns or alpha")
        offsets, weights = decode_bags(table, payload, bag_fields)
        gradients = in_rows(table, values, max(0, len(offsets) - 1), table.dim)
        return checked_gradients(table, keys, gradients, offsets, weights)
    alpha = 1 if alpha is None else alpha
    if column_field:
        columns = unpack(payload, column_field, INT32, table, "columns")
        return checked_update(table, operation, keys, values, columns=columns, alpha=alpha)
    if operation is Operation.DELETE:
        return checked_update(table, operation, keys, values if values.size else None, alpha=alpha)
    row_count = table.dim if operation is Operation.TRANSFORM else len(keys)
    width = table.state_dim if operation is Operation.SET_STATE else table.dim
    rows = in_rows(table, values, row_count, width)
    return checked_update(table, operation, keys, rows, alpha=alpha)


def _encode_ticket(ticket: Ticket) -> bytes:
    request = rows_pb2.PushRequest()
    message = request.ticket
    message.writer, message.sequence = ticket.writer, ticket.sequence
    message.last_part, message.first_sent_ms = ticket.last_part, ticket.first_sent_ms
    message.client = ticket.client
    if ticket.part or ticket.pipelined or ticket.retry or ticket.epoch:
        message.part, message.pipelined = ticket.part, ticket.pipelined
        message.follows_unacknowledged = ticket.follows_unacknowledged
        message.retry, message.epoch = ticket.retry, ticket.epoch
    if member := ticket.membership:
        out = message.membership
        encode_ref(member.table.ref, out.table)
        out.group, out.rank, out.world_size = member.group, member.rank, member.world_size
        out.action = getattr(rows_pb2.Membership, f"ACTION_{member.action.upper()}")
        out.step, out.start_step, out.epoch = member.step, member.start_step, member.epoch
        for table in member.more_tables or ():
            encode_ref(table.ref, out.more_tables.add())
    return request.SerializeToString()


def _decode_ticket(message: rows_pb2.Ticket, resolve: Resolve) -> Ticket:
    return Ticket(
        message.writer,
        message.sequence,
        message.part,
        message.last_part,
        message.pipelined,
        message.follows_unacknowledged,
        message.retry,
        message.first_sent_ms,
        _decode_member(message.membership, resolve) if message.HasField("membership") else None,
        message.client,
        message.epoch,
    )


def _decode_member(message: rows_pb2.Membership, resolve: Resolve) -> Membership:
    table = resolve(decode_ref(message.table))
    if message.action not in _ACTIONS:
        raise InvalidArgument(f"{table}: a group member's push needs a known action")
    check_batch_count(message.more_tables)
    return Membership(
        table,
        message.group,
        message.rank,
        message.world_size,
        _ACTIONS[message.action],
        message.step,
        message.start_step,
        message.epoch,
        tuple(resolve(decode_ref(ref)) for ref in message.more_tables[:]) or None,
    )
