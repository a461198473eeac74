from embedserve.v1 import common_pb2 as _common_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Operation(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OPERATION_UNSPECIFIED: _ClassVar[Operation]
    OPERATION_ADD: _ClassVar[Operation]
    OPERATION_SET: _ClassVar[Operation]
    OPERATION_DELETE: _ClassVar[Operation]
    OPERATION_MUL: _ClassVar[Operation]
    OPERATION_MIN: _ClassVar[Operation]
    OPERATION_MAX: _ClassVar[Operation]
    OPERATION_MEAN: _ClassVar[Operation]
    OPERATION_ADD_ELEMENTS: _ClassVar[Operation]
    OPERATION_SET_ELEMENTS: _ClassVar[Operation]
    OPERATION_TRANSFORM: _ClassVar[Operation]
    OPERATION_GRADIENTS: _ClassVar[Operation]
    OPERATION_SET_STATE: _ClassVar[Operation]

class Missing(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    MISSING_UNSPECIFIED: _ClassVar[Missing]
    MISSING_INITIAL: _ClassVar[Missing]
    MISSING_ZEROS: _ClassVar[Missing]
    MISSING_ERROR: _ClassVar[Missing]
OPERATION_UNSPECIFIED: Operation
OPERATION_ADD: Operation
OPERATION_SET: Operation
OPERATION_DELETE: Operation
OPERATION_MUL: Operation
OPERATION_MIN: Operation
OPERATION_MAX: Operation
OPERATION_MEAN: Operation
OPERATION_ADD_ELEMENTS: Operation
OPERATION_SET_ELEMENTS: Operation
OPERATION_TRANSFORM: Operation
OPERATION_GRADIENTS: Operation
OPERATION_SET_STATE: Operation
MISSING_UNSPECIFIED: Missing
MISSING_INITIAL: Missing
MISSING_ZEROS: Missing
MISSING_ERROR: Missing

class Bags(_message.Message):
    __slots__ = ("offsets", "packed_offsets", "weights", "packed_weights")
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    PACKED_OFFSETS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    PACKED_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    offsets: _containers.RepeatedScalarFieldContainer[int]
    packed_offsets: _common_pb2.Packed
    weights: _containers.RepeatedScalarFieldContainer[float]
    packed_weights: _common_pb2.Packed
    def __init__(self, offsets: _Optional[_Iterable[int]] = ..., packed_offsets: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ..., weights: _Optional[_Iterable[float]] = ..., packed_weights: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ("table", "operation", "keys", "packed_keys", "values", "packed_values", "alpha", "columns", "packed_columns", "bags", "lr")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    OPERATION_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PACKED_KEYS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    PACKED_VALUES_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    PACKED_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    BAGS_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    table: _common_pb2.TableRef
    operation: Operation
    keys: _containers.RepeatedScalarFieldContainer[int]
    packed_keys: _common_pb2.Packed
    values: _containers.RepeatedScalarFieldContainer[float]
    packed_values: _common_pb2.Packed
    alpha: float
    columns: _containers.RepeatedScalarFieldContainer[int]
    packed_columns: _common_pb2.Packed
    bags: Bags
    lr: float
    def __init__(self, table: _Optional[_Union[_common_pb2.TableRef, _Mapping]] = ..., operation: _Optional[_Union[Operation, str]] = ..., keys: _Optional[_Iterable[int]] = ..., packed_keys: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ..., values: _Optional[_Iterable[float]] = ..., packed_values: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ..., alpha: _Optional[float] = ..., columns: _Optional[_Iterable[int]] = ..., packed_columns: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ..., bags: _Optional[_Union[Bags, _Mapping]] = ..., lr: _Optional[float] = ...) -> None: ...

class Ticket(_message.Message):
    __slots__ = ("writer", "sequence", "part", "last_part", "pipelined", "follows_unacknowledged", "retry", "first_sent_ms", "membership", "client", "epoch")
    WRITER_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    LAST_PART_FIELD_NUMBER: _ClassVar[int]
    PIPELINED_FIELD_NUMBER: _ClassVar[int]
    FOLLOWS_UNACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    RETRY_FIELD_NUMBER: _ClassVar[int]
    FIRST_SENT_MS_FIELD_NUMBER: _ClassVar[int]
    MEMBERSHIP_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    writer: bytes
    sequence: int
    part: int
    last_part: bool
    pipelined: bool
    follows_unacknowledged: bool
    retry: bool
    first_sent_ms: int
    membership: Membership
    client: int
    epoch: int
    def __init__(self, writer: _Optional[bytes] = ..., sequence: _Optional[int] = ..., part: _Optional[int] = ..., last_part: bool = ..., pipelined: bool = ..., follows_unacknowledged: bool = ..., retry: bool = ..., first_sent_ms: _Optional[int] = ..., membership: _Optional[_Union[Membership, _Mapping]] = ..., client: _Optional[int] = ..., epoch: _Optional[int] = ...) -> None: ...

class Membership(_message.Message):
    __slots__ = ("table", "group", "rank", "world_size", "action", "step", "start_step", "epoch", "more_tables")
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ACTION_UNSPECIFIED: _ClassVar[Membership.Action]
        ACTION_JOIN: _ClassVar[Membership.Action]
        ACTION_STEP: _ClassVar[Membership.Action]
        ACTION_LEAVE: _ClassVar[Membership.Action]
    ACTION_UNSPECIFIED: Membership.Action
    ACTION_JOIN: Membership.Action
    ACTION_STEP: Membership.Action
    ACTION_LEAVE: Membership.Action
    TABLE_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    START_STEP_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    MORE_TABLES_FIELD_NUMBER: _ClassVar[int]
    table: _common_pb2.TableRef
    group: str
    rank: int
    world_size: int
    action: Membership.Action
    step: int
    start_step: int
    epoch: int
    more_tables: _containers.RepeatedCompositeFieldContainer[_common_pb2.TableRef]
    def __init__(self, table: _Optional[_Union[_common_pb2.TableRef, _Mapping]] = ..., group: _Optional[str] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., action: _Optional[_Union[Membership.Action, str]] = ..., step: _Optional[int] = ..., start_step: _Optional[int] = ..., epoch: _Optional[int] = ..., more_tables: _Optional[_Iterable[_Union[_common_pb2.TableRef, _Mapping]]] = ...) -> None: ...

class PushRequest(_message.Message):
    __slots__ = ("payload", "id", "updates", "ticket", "timeout_ms")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    id: int
    updates: _containers.RepeatedCompositeFieldContainer[Update]
    ticket: Ticket
    timeout_ms: int
    def __init__(self, payload: _Optional[bytes] = ..., id: _Optional[int] = ..., updates: _Optional[_Iterable[_Union[Update, _Mapping]]] = ..., ticket: _Optional[_Union[Ticket, _Mapping]] = ..., timeout_ms: _Optional[int] = ...) -> None: ...

class PushResponse(_message.Message):
    __slots__ = ("id", "error")
    ID_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    id: int
    error: _common_pb2.Error
    def __init__(self, id: _Optional[int] = ..., error: _Optional[_Union[_common_pb2.Error, _Mapping]] = ...) -> None: ...

class Read(_message.Message):
    __slots__ = ("table", "keys", "packed_keys", "missing", "projection", "with_found", "omit_rows", "bags", "mean", "allow_places")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PACKED_KEYS_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    PROJECTION_FIELD_NUMBER: _ClassVar[int]
    WITH_FOUND_FIELD_NUMBER: _ClassVar[int]
    OMIT_ROWS_FIELD_NUMBER: _ClassVar[int]
    BAGS_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    ALLOW_PLACES_FIELD_NUMBER: _ClassVar[int]
    table: _common_pb2.TableRef
    keys: _containers.RepeatedScalarFieldContainer[int]
    packed_keys: _common_pb2.Packed
    missing: Missing
    projection: str
    with_found: bool
    omit_rows: bool
    bags: Bags
    mean: bool
    allow_places: bool
    def __init__(self, table: _Optional[_Union[_common_pb2.TableRef, _Mapping]] = ..., keys: _Optional[_Iterable[int]] = ..., packed_keys: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ..., missing: _Optional[_Union[Missing, str]] = ..., projection: _Optional[str] = ..., with_found: bool = ..., omit_rows: bool = ..., bags: _Optional[_Union[Bags, _Mapping]] = ..., mean: bool = ..., allow_places: bool = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("read", "first_key", "dim", "rows", "packed_rows", "found", "packed_found", "projection_version", "packed_places", "published_version")
    READ_FIELD_NUMBER: _ClassVar[int]
    FIRST_KEY_FIELD_NUMBER: _ClassVar[int]
    DIM_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    PACKED_ROWS_FIELD_NUMBER: _ClassVar[int]
    FOUND_FIELD_NUMBER: _ClassVar[int]
    PACKED_FOUND_FIELD_NUMBER: _ClassVar[int]
    PROJECTION_VERSION_FIELD_NUMBER: _ClassVar[int]
    PACKED_PLACES_FIELD_NUMBER: _ClassVar[int]
    PUBLISHED_VERSION_FIELD_NUMBER: _ClassVar[int]
    read: int
    first_key: int
    dim: int
    rows: _containers.RepeatedScalarFieldContainer[float]
    packed_rows: _common_pb2.Packed
    found: _containers.RepeatedScalarFieldContainer[bool]
    packed_found: _common_pb2.Packed
    projection_version: int
    packed_places: _common_pb2.Packed
    published_version: int
    def __init__(self, read: _Optional[int] = ..., first_key: _Optional[int] = ..., dim: _Optional[int] = ..., rows: _Optional[_Iterable[float]] = ..., packed_rows: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ..., found: _Optional[_Iterable[bool]] = ..., packed_found: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ..., projection_version: _Optional[int] = ..., packed_places: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ..., published_version: _Optional[int] = ...) -> None: ...

class LookupRequest(_message.Message):
    __slots__ = ("payload", "id", "reads", "timeout_ms", "max_staleness_s")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    READS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    MAX_STALENESS_S_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    id: int
    reads: _containers.RepeatedCompositeFieldContainer[Read]
    timeout_ms: int
    max_staleness_s: float
    def __init__(self, payload: _Optional[bytes] = ..., id: _Optional[int] = ..., reads: _Optional[_Iterable[_Union[Read, _Mapping]]] = ..., timeout_ms: _Optional[int] = ..., max_staleness_s: _Optional[float] = ...) -> None: ...

class LookupResponse(_message.Message):
    __slots__ = ("payload", "id", "error", "results", "more")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    id: int
    error: _common_pb2.Error
    results: _containers.RepeatedCompositeFieldContainer[Result]
    more: bool
    def __init__(self, payload: _Optional[bytes] = ..., id: _Optional[int] = ..., error: _Optional[_Union[_common_pb2.Error, _Mapping]] = ..., results: _Optional[_Iterable[_Union[Result, _Mapping]]] = ..., more: bool = ...) -> None: ...

class ContainsRequest(_message.Message):
    __slots__ = ("payload", "table", "keys", "packed_keys", "max_staleness_s")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PACKED_KEYS_FIELD_NUMBER: _ClassVar[int]
    MAX_STALENESS_S_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    table: _common_pb2.TableRef
    keys: _containers.RepeatedScalarFieldContainer[int]
    packed_keys: _common_pb2.Packed
    max_staleness_s: float
    def __init__(self, payload: _Optional[bytes] = ..., table: _Optional[_Union[_common_pb2.TableRef, _Mapping]] = ..., keys: _Optional[_Iterable[int]] = ..., packed_keys: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ..., max_staleness_s: _Optional[float] = ...) -> None: ...

class ContainsResponse(_message.Message):
    __slots__ = ("found",)
    FOUND_FIELD_NUMBER: _ClassVar[int]
    found: _containers.RepeatedScalarFieldContainer[bool]
    def __init__(self, found: _Optional[_Iterable[bool]] = ...) -> None: ...

class ScanCursor(_message.Message):
    __slots__ = ("shard", "scan", "page", "basis")
    SHARD_FIELD_NUMBER: _ClassVar[int]
    SCAN_FIELD_NUMBER: _ClassVar[int]
    PAGE_FIELD_NUMBER: _ClassVar[int]
    BASIS_FIELD_NUMBER: _ClassVar[int]
    shard: int
    scan: int
    page: int
    basis: int
    def __init__(self, shard: _Optional[int] = ..., scan: _Optional[int] = ..., page: _Optional[int] = ..., basis: _Optional[int] = ...) -> None: ...

class ScanRequest(_message.Message):
    __slots__ = ("table", "projection", "with_state", "cursor", "abandon", "scan_id")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    PROJECTION_FIELD_NUMBER: _ClassVar[int]
    WITH_STATE_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    ABANDON_FIELD_NUMBER: _ClassVar[int]
    SCAN_ID_FIELD_NUMBER: _ClassVar[int]
    table: _common_pb2.TableRef
    projection: str
    with_state: bool
    cursor: ScanCursor
    abandon: bool
    scan_id: int
    def __init__(self, table: _Optional[_Union[_common_pb2.TableRef, _Mapping]] = ..., projection: _Optional[str] = ..., with_state: bool = ..., cursor: _Optional[_Union[ScanCursor, _Mapping]] = ..., abandon: bool = ..., scan_id: _Optional[int] = ...) -> None: ...

class ScanResponse(_message.Message):
    __slots__ = ("payload", "packed_keys", "packed_rows", "packed_state", "next")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    PACKED_KEYS_FIELD_NUMBER: _ClassVar[int]
    PACKED_ROWS_FIELD_NUMBER: _ClassVar[int]
    PACKED_STATE_FIELD_NUMBER: _ClassVar[int]
    NEXT_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    packed_keys: _common_pb2.Packed
    packed_rows: _common_pb2.Packed
    packed_state: _common_pb2.Packed
    next: ScanCursor
    def __init__(self, payload: _Optional[bytes] = ..., packed_keys: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ..., packed_rows: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ..., packed_state: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ..., next: _Optional[_Union[ScanCursor, _Mapping]] = ...) -> None: ...
