"""Push requests."""

from embedserve.core.dtypes import INT32
from embedserve.core.errors import InvalidArgument, ResourceExhausted
from embedserve.core.gradients import checked_gradients
from embedserve.core.limits import MAX_MESSAGE_BYTES
from embedserve.core.tickets import Action, Membership, Push, Ticket
from embedserve.core.updates import ON_ELEMENTS, Operation, Update, checked_update
from embedserve.v1 import rows_pb2
from embedserve.wire.messages.definitions import Resolve, decode_ref, refer_to
from embedserve.wire.messages.payload import Packer, either
from embedserve.wire.messages.tensors import (
    check_batch_count,
    decode_bags,
    decode_keys,
    decode_values,
    encode_bags,
    in_rows,
)

_TO_WIRE: dict[Operation, rows_pb2.Operation] = {
    op: getattr(rows_pb2, f"OPERATION_{op.name}") for op in Operation if op is not Operation.EVICT
}
_OPERATIONS = {wire: op for op, wire in _TO_WIRE.items()}
_ACTIONS: dict[int, Action] = {
    rows_pb2.Membership.ACTION_JOIN: "join",
    rows_pb2.Membership.ACTION_STEP: "step",
    rows_pb2.Membership.ACTION_LEAVE: "leave",
}


def encode_push(request_id: int, push: Push, timeout_ms: int = 0) -> bytes:
    request, packer = rows_pb2.PushRequest(id=request_id, timeout_ms=timeout_ms), Packer()
    for update in push.updates:
        message = request.updates.add(operation=_TO_WIRE[update.operation])
        refer_to(update.table, message.table)
        packer.add(update.keys, message.packed_keys)
        values = update.values if update.matrix is None else update.matrix
        if values is not None:
            packer.add(values, message.packed_values, typed=True)
        if update.columns is not None:
            packer.add(update.columns, message.packed_columns)
        if update.bags is not None:
            encode_bags(update.bags, message.bags, packer)
        if update.alpha != 1:
            message.alpha = update.alpha
    if push.ticket:
        _encode_ticket(push.ticket, request.ticket)
    return packer.serialize(request)


def decode_push(
    request: rows_pb2.PushRequest,
    payload: memoryview,
    resolve: Resolve,
    max_bytes: int = MAX_MESSAGE_BYTES,
) -> Push:
    """The push, checked whole. Its arrays are views of the payload."""
    check_batch_count(request.updates)
    push, size_bytes = Push([]), 0
    for message in request.updates[:]:
        push.updates.append(_decode_update(message, payload, resolve))
        size_bytes += push.updates[-1].size_bytes
        if size_bytes > max_bytes:  # tensors may share bytes of the payload
            raise ResourceExhausted(
                f"a push's tensors are over the max_message_bytes of {max_bytes}; split it",
                limit="max_message_bytes",
            )
    if request.HasField("ticket"):
        push.ticket = _decode_ticket(request.ticket, resolve)
        push.check()
    return push


def _decode_update(message: rows_pb2.Update, payload: memoryview, resolve: Resolve) -> Update:
    table = resolve(decode_ref(message.table))
    operation = _OPERATIONS.get(message.operation)
    if operation is None:
        raise InvalidArgument(f"{table}: an update needs a known operation, such as OPERATION_ADD")
    keys = decode_keys(table, payload, message)
    values = decode_values(table, payload, message.packed_values, message.values)
    if message.HasField("bags"):
        if operation is not Operation.GRADIENTS or message.columns or message.HasField("alpha"):
            raise InvalidArgument(f"{table}: bags go with gradients only, without columns or alpha")
        offsets, weights = decode_bags(table, payload, message.bags)
        gradients = in_rows(table, values, max(0, len(offsets) - 1), table.dim)
        return checked_gradients(table, keys, gradients, offsets, weights)
    columns = None
    if operation in ON_ELEMENTS or message.columns or message.packed_columns.length:
        columns = either(payload, message.packed_columns, message.columns, INT32, table, "columns")
    elif operation is not Operation.DELETE:
        row_count = table.dim if operation is Operation.TRANSFORM else len(keys)
        width = table.state_dim if operation is Operation.SET_STATE else table.dim
        values = in_rows(table, values, row_count, width)
    return checked_update(
        table,
        operation,
        keys,
        None if operation is Operation.DELETE and not values.size else values,
        columns=columns,
        alpha=message.alpha if message.HasField("alpha") else 1,
    )


def _encode_ticket(ticket: Ticket, message: rows_pb2.Ticket) -> None:
    message.writer, message.sequence, message.part = ticket.writer, ticket.sequence, ticket.part
    message.last_part, message.pipelined = ticket.last_part, ticket.pipelined
    message.follows_unacknowledged = ticket.follows_unacknowledged
    message.retry, message.first_sent_ms = ticket.retry, ticket.first_sent_ms
    if member := ticket.membership:
        out = message.membership
        refer_to(member.table, out.table)
        out.group, out.rank, out.world_size = member.group, member.rank, member.world_size
        out.action = getattr(rows_pb2.Membership, f"ACTION_{member.action.upper()}")
        out.step, out.start_step = member.step, member.start_step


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
    )


def _decode_member(message: rows_pb2.Membership, resolve: Resolve) -> Membership:
    table = resolve(decode_ref(message.table))
    if message.action not in _ACTIONS:
        raise InvalidArgument(f"{table}: a group member's push needs a known action")
    return Membership(
        table,
        message.group,
        message.rank,
        message.world_size,
        _ACTIONS[message.action],
        message.step,
        message.start_step,
    )
