from embedserve.v1 import common_pb2 as _common_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TableCursor(_message.Message):
    __slots__ = ("table", "cursor", "projection", "restored_version", "same_epoch")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    PROJECTION_FIELD_NUMBER: _ClassVar[int]
    RESTORED_VERSION_FIELD_NUMBER: _ClassVar[int]
    SAME_EPOCH_FIELD_NUMBER: _ClassVar[int]
    table: _common_pb2.TableRef
    cursor: str
    projection: str
    restored_version: int
    same_epoch: bool
    def __init__(self, table: _Optional[_Union[_common_pb2.TableRef, _Mapping]] = ..., cursor: _Optional[str] = ..., projection: _Optional[str] = ..., restored_version: _Optional[int] = ..., same_epoch: bool = ...) -> None: ...

class ChangesRequest(_message.Message):
    __slots__ = ("tables", "wait_ms", "resume")
    TABLES_FIELD_NUMBER: _ClassVar[int]
    WAIT_MS_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedCompositeFieldContainer[TableCursor]
    wait_ms: int
    resume: bool
    def __init__(self, tables: _Optional[_Iterable[_Union[TableCursor, _Mapping]]] = ..., wait_ms: _Optional[int] = ..., resume: bool = ...) -> None: ...

class TableChanges(_message.Message):
    __slots__ = ("index", "reset", "packed_keys", "packed_rows", "dim", "packed_deleted", "cursor", "caught_up")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    RESET_FIELD_NUMBER: _ClassVar[int]
    PACKED_KEYS_FIELD_NUMBER: _ClassVar[int]
    PACKED_ROWS_FIELD_NUMBER: _ClassVar[int]
    DIM_FIELD_NUMBER: _ClassVar[int]
    PACKED_DELETED_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    CAUGHT_UP_FIELD_NUMBER: _ClassVar[int]
    index: int
    reset: bool
    packed_keys: _common_pb2.Packed
    packed_rows: _common_pb2.Packed
    dim: int
    packed_deleted: _common_pb2.Packed
    cursor: str
    caught_up: bool
    def __init__(self, index: _Optional[int] = ..., reset: bool = ..., packed_keys: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ..., packed_rows: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ..., dim: _Optional[int] = ..., packed_deleted: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ..., cursor: _Optional[str] = ..., caught_up: bool = ...) -> None: ...

class ChangesResponse(_message.Message):
    __slots__ = ("payload", "tables", "caught_up", "catalog_version", "purge_id", "waited_ms", "lag_s")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    CAUGHT_UP_FIELD_NUMBER: _ClassVar[int]
    CATALOG_VERSION_FIELD_NUMBER: _ClassVar[int]
    PURGE_ID_FIELD_NUMBER: _ClassVar[int]
    WAITED_MS_FIELD_NUMBER: _ClassVar[int]
    LAG_S_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    tables: _containers.RepeatedCompositeFieldContainer[TableChanges]
    caught_up: bool
    catalog_version: int
    purge_id: int
    waited_ms: int
    lag_s: float
    def __init__(self, payload: _Optional[bytes] = ..., tables: _Optional[_Iterable[_Union[TableChanges, _Mapping]]] = ..., caught_up: bool = ..., catalog_version: _Optional[int] = ..., purge_id: _Optional[int] = ..., waited_ms: _Optional[int] = ..., lag_s: _Optional[float] = ...) -> None: ...

class GetMatrixRequest(_message.Message):
    __slots__ = ("table", "projection")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    PROJECTION_FIELD_NUMBER: _ClassVar[int]
    table: _common_pb2.TableRef
    projection: str
    def __init__(self, table: _Optional[_Union[_common_pb2.TableRef, _Mapping]] = ..., projection: _Optional[str] = ...) -> None: ...

class GetMatrixResponse(_message.Message):
    __slots__ = ("payload", "packed_matrix", "version")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    PACKED_MATRIX_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    packed_matrix: _common_pb2.Packed
    version: int
    def __init__(self, payload: _Optional[bytes] = ..., packed_matrix: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ..., version: _Optional[int] = ...) -> None: ...

class CopiedRows(_message.Message):
    __slots__ = ("table_id", "packed_keys", "packed_rows", "packed_deleted", "begins_reset", "ends_reset")
    TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    PACKED_KEYS_FIELD_NUMBER: _ClassVar[int]
    PACKED_ROWS_FIELD_NUMBER: _ClassVar[int]
    PACKED_DELETED_FIELD_NUMBER: _ClassVar[int]
    BEGINS_RESET_FIELD_NUMBER: _ClassVar[int]
    ENDS_RESET_FIELD_NUMBER: _ClassVar[int]
    table_id: int
    packed_keys: _common_pb2.Packed
    packed_rows: _common_pb2.Packed
    packed_deleted: _common_pb2.Packed
    begins_reset: bool
    ends_reset: bool
    def __init__(self, table_id: _Optional[int] = ..., packed_keys: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ..., packed_rows: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ..., packed_deleted: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ..., begins_reset: bool = ..., ends_reset: bool = ...) -> None: ...

class CopyRequest(_message.Message):
    __slots__ = ("payload", "key", "sequence", "tables", "current_at_s")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    CURRENT_AT_S_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    key: str
    sequence: int
    tables: _containers.RepeatedCompositeFieldContainer[CopiedRows]
    current_at_s: float
    def __init__(self, payload: _Optional[bytes] = ..., key: _Optional[str] = ..., sequence: _Optional[int] = ..., tables: _Optional[_Iterable[_Union[CopiedRows, _Mapping]]] = ..., current_at_s: _Optional[float] = ...) -> None: ...

class CopyResponse(_message.Message):
    __slots__ = ("now_s",)
    NOW_S_FIELD_NUMBER: _ClassVar[int]
    now_s: float
    def __init__(self, now_s: _Optional[float] = ...) -> None: ...
