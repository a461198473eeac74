"""Lookup requests."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from embedserve.core.bags import Bags, as_bags
from embedserve.core.definition import TableDefinition, TableRef
from embedserve.core.dtypes import Array, Keys
from embedserve.core.errors import InvalidArgument, ResourceExhausted
from embedserve.core.inputs import as_keys
from embedserve.core.limits import MAX_BATCHES_PER_MESSAGE, MAX_REPLY_BYTES
from embedserve.core.reads import Missing, Read
from embedserve.v1 import rows_pb2
from embedserve.wire.messages.definitions import Resolve, decode_ref, encode_ref
from embedserve.wire.messages.payload import (
    REMEMBERED_BATCHES,
    REMEMBERED_SHAPES,
    Encoded,
    PayloadLayout,
    parse_fields,
    parser,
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
    packed_bytes,
    place_bags,
    tensor_bytes,
    tensor_field,
)

_TO_WIRE = {
    "initial": rows_pb2.MISSING_UNSPECIFIED,
    "zeros": rows_pb2.MISSING_ZEROS,
    "error": rows_pb2.MISSING_ERROR,
}
_MISSING: dict[int, Missing] = {
    rows_pb2.MISSING_UNSPECIFIED: "initial",
    rows_pb2.MISSING_INITIAL: "initial",
    rows_pb2.MISSING_ZEROS: "zeros",
    rows_pb2.MISSING_ERROR: "error",
}


class ReadFields(NamedTuple):
    """A `Read` message, as plain values."""

    table: TableRef
    keys: TensorField
    is_plain: bool
    missing: int
    projection: str
    with_found: bool
    omit_rows: bool
    bags: BagsFields | None
    mean: bool
    allow_places: bool


@dataclass(slots=True)
class LookupFields:
    """A `LookupRequest`, as plain values. Requests of one shape share one of these."""

    id: int
    timeout_ms: int
    reads: Sequence[Any]  # `ReadFields`, unless there are too many
    payload: bytes
    tensor_bytes: int
    max_staleness_s: float = 0.0  # or 0 for no limit
    is_known: bool = False  # whether a shard has served this shape before
    plan: Any = None  # and its `LookupPlan`, if it has one


def encode_lookup(
    reads: Sequence[Read], timeout_ms: int = 0, max_staleness_s: float = 0.0
) -> Encoded:
    """A request without an id."""
    if len(reads) >= FEWEST_BATCHES and all(read.bags is None for read in reads):
        keys = [read.keys for read in reads]
        sizes = [each.nbytes for each in keys]
        if suits_stencil(len(reads), sum(sizes)):
            rest = rows_pb2.LookupRequest(timeout_ms=timeout_ms, max_staleness_s=max_staleness_s)
            spans, header, tail = back_to_back(sizes, rest)
            stencil = _stencil(*[(read.table.ref, read.options) for read in reads])
            return [b"".join([header, *keys, stencil.fill(spans), tail])]  # type: ignore[list-item]
    arrays: list[Array] = []
    return lookup_layout(reads, timeout_ms, arrays, max_staleness_s).pack(arrays)


def lookup_layout(
    reads: Sequence[Read], timeout_ms: int, arrays: list[Array], max_staleness_s: float = 0.0
) -> PayloadLayout:
    """That of a request for these reads, whose arrays are appended to `arrays`."""
    shapes: list[Any] = [timeout_ms, max_staleness_s]
    for read in reads:
        keys, bags = read.keys, read.bags
        arrays.append(keys)
        if bags is not None:
            arrays += bags.arrays
        shapes.append(
            (read.table.ref, len(keys), bags is not None and bags.sizes_bytes, read.options)
        )
    return (_known_layout if len(reads) <= REMEMBERED_BATCHES else _layout)(*shapes)


def lookup_fields(request: rows_pb2.LookupRequest) -> LookupFields:
    reads = request.reads
    if len(reads) > MAX_BATCHES_PER_MESSAGE:
        return LookupFields(request.id, request.timeout_ms, reads, b"", 0)
    fields = list(map(_read_fields, reads[:]))
    size_bytes = sum(tensor_bytes(each.bags, each.keys) for each in fields)
    return LookupFields(
        request.id, request.timeout_ms, fields, request.payload, size_bytes, request.max_staleness_s
    )


def contains_fields(request: rows_pb2.ContainsRequest) -> LookupFields:
    """The lookup that answers it, with a packed mask."""
    keys = tensor_field(request.packed_keys, request.keys)
    read = _read_fields(rows_pb2.Read(table=request.table, packed_keys={}, omit_rows=True))
    reads = [read._replace(keys=keys)]
    return LookupFields(0, 0, reads, b"", tensor_bytes(None, keys), request.max_staleness_s)


def decode_lookup(
    request: LookupFields, payload: memoryview, resolve: Resolve, max_bytes: int = MAX_REPLY_BYTES
) -> list[Read]:
    """The reads, checked whole, and with them the size of their reply."""
    check_batch_count(request.reads)
    if not request.max_staleness_s >= 0:
        raise InvalidArgument(f"max_staleness_s must be 0 or more; got {request.max_staleness_s}")
    reads, reply_bytes = [], 0
    for fields in request.reads:
        table, bags = resolve(fields.table), fields.bags
        # Repeated numbers grow when they are decoded, so they are counted first.
        row_count = max(fields.keys.plain_count, bags.offsets.plain_count - 1 if bags else 0)
        if reply_bytes + 8 * row_count > max_bytes:
            raise _too_large(table, max_bytes)
        read = _decode_read(fields, payload, table)
        reads.append(read)
        reply_bytes += read.counted_bytes
        if reply_bytes > max_bytes:
            raise _too_large(table, max_bytes)
    return reads


def checked_tensors(
    table: TableDefinition, payload: memoryview, fields: ReadFields
) -> tuple[Keys, Bags | None]:
    keys = decode_keys(table, payload, fields.keys)
    if table.key_limit is not None:
        as_keys(table, keys)
    if fields.bags:
        offsets, weights = decode_bags(table, payload, fields.bags)
        mode = "mean" if fields.mean else "sum"
        return keys, as_bags(table, keys.shape, offsets, weights, mode=mode)
    if fields.mean:
        raise InvalidArgument(f"{table}: a mean needs bags")
    return keys, None


def _too_large(table: TableDefinition, max_bytes: int) -> ResourceExhausted:
    return ResourceExhausted(
        f"{table}: the rows asked for are over the max_reply_bytes of {max_bytes}; "
        "ask for fewer keys",
        limit="max_reply_bytes",
    )


def _layout(timeout_ms: int, max_staleness_s: float, *shapes: Any) -> PayloadLayout:
    request = rows_pb2.LookupRequest(timeout_ms=timeout_ms, max_staleness_s=max_staleness_s)
    layout = PayloadLayout()
    for ref, key_count, bag_sizes, options in shapes:
        message = _add_read(request, ref, options, has_bags=bool(bag_sizes))
        layout.place(8 * key_count, message.packed_keys)
        if bag_sizes:
            place_bags(bag_sizes, message.bags, layout)
    return layout.finish(request)


_known_layout = lru_cache(REMEMBERED_SHAPES)(_layout)


@lru_cache(REMEMBERED_SHAPES)
def _stencil(*shapes: Any) -> Stencil:
    request = rows_pb2.LookupRequest()
    reads = [_add_read(request, ref, options, has_bags=False) for ref, options in shapes]
    return Stencil(request, [read.packed_keys for read in reads])


def _add_read(
    request: rows_pb2.LookupRequest, ref: TableRef, options: tuple[Any, ...], *, has_bags: bool
) -> rows_pb2.Read:
    missing, projection, with_found, omit_rows, mean, allows_places = options
    message = request.reads.add(allow_places=allows_places)
    encode_ref(ref, message.table)
    if missing != "initial" or projection or with_found or omit_rows:
        message.missing, message.projection = _TO_WIRE[missing], projection
        message.with_found, message.omit_rows = with_found, omit_rows
    if has_bags:
        message.mean = mean
    return message


_known_stencils = KnownStencils[Sequence[ReadFields]]()


@parser
def parse_lookup(data: bytes) -> LookupFields:
    if known := _known_stencils.read(data):
        earlier, spans, _, tail = known
        if not (rest := lookup_fields(parse_fields(rows_pb2.LookupRequest, tail))).reads:
            rest.tensor_bytes = packed_bytes(len(earlier), spans)
            rest.reads = [
                ReadFields(
                    read.table, TensorField(offset, length, read.keys.dtype, None), *read[2:]
                )
                for read, offset, length in zip(earlier, spans[::2], spans[1::2], strict=True)
            ]
            return rest
    request = parse_fields(rows_pb2.LookupRequest, data)
    fields = lookup_fields(request)
    if is_stencilled(request, len(fields.reads), data) and not any(
        read.is_plain or read.keys.plain or read.bags for read in fields.reads
    ):
        blank = rows_pb2.LookupRequest(reads=request.reads)
        stencil = Stencil(blank, [read.packed_keys for read in blank.reads])
        _known_stencils.learn(stencil, fields.reads, data)
    return fields


def _read_fields(message: rows_pb2.Read) -> ReadFields:
    return ReadFields(
        decode_ref(message.table),
        tensor_field(message.packed_keys, message.keys),
        not message.HasField("packed_keys"),
        message.missing,
        message.projection,
        message.with_found,
        message.omit_rows,
        bags_fields(message.bags) if message.HasField("bags") else None,
        message.mean,
        message.allow_places,
    )


def _decode_read(fields: ReadFields, payload: memoryview, table: TableDefinition) -> Read:
    _, _, plain, choice, projection, with_found, omit_rows, _, mean, places = fields
    missing = _MISSING.get(choice)
    if missing is None:
        raise InvalidArgument(f"{table}: there is no choice {choice} for missing keys")
    keys, bags = checked_tensors(table, payload, fields)
    places = places and not plain
    return Read(table, keys, missing, projection, with_found, omit_rows, bags, mean, places, plain)
