from embedserve.v1 import common_pb2 as _common_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ProcessActivity(_message.Message):
    __slots__ = ("name", "run", "uptime_s", "cpu_s", "busy_s", "resident_bytes", "size_bytes", "memory_limit_bytes", "rows_read", "rows_missed", "rows_pushed", "refusals", "last_write_ms", "lookups", "pushes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    UPTIME_S_FIELD_NUMBER: _ClassVar[int]
    CPU_S_FIELD_NUMBER: _ClassVar[int]
    BUSY_S_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    ROWS_READ_FIELD_NUMBER: _ClassVar[int]
    ROWS_MISSED_FIELD_NUMBER: _ClassVar[int]
    ROWS_PUSHED_FIELD_NUMBER: _ClassVar[int]
    REFUSALS_FIELD_NUMBER: _ClassVar[int]
    LAST_WRITE_MS_FIELD_NUMBER: _ClassVar[int]
    LOOKUPS_FIELD_NUMBER: _ClassVar[int]
    PUSHES_FIELD_NUMBER: _ClassVar[int]
    name: str
    run: str
    uptime_s: float
    cpu_s: float
    busy_s: float
    resident_bytes: int
    size_bytes: int
    memory_limit_bytes: int
    rows_read: int
    rows_missed: int
    rows_pushed: int
    refusals: int
    last_write_ms: int
    lookups: _containers.RepeatedScalarFieldContainer[int]
    pushes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., run: _Optional[str] = ..., uptime_s: _Optional[float] = ..., cpu_s: _Optional[float] = ..., busy_s: _Optional[float] = ..., resident_bytes: _Optional[int] = ..., size_bytes: _Optional[int] = ..., memory_limit_bytes: _Optional[int] = ..., rows_read: _Optional[int] = ..., rows_missed: _Optional[int] = ..., rows_pushed: _Optional[int] = ..., refusals: _Optional[int] = ..., last_write_ms: _Optional[int] = ..., lookups: _Optional[_Iterable[int]] = ..., pushes: _Optional[_Iterable[int]] = ...) -> None: ...

class TableActivity(_message.Message):
    __slots__ = ("name", "id", "rows_read", "rows_missed", "rows_pushed", "last_write_ms")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    ROWS_READ_FIELD_NUMBER: _ClassVar[int]
    ROWS_MISSED_FIELD_NUMBER: _ClassVar[int]
    ROWS_PUSHED_FIELD_NUMBER: _ClassVar[int]
    LAST_WRITE_MS_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: int
    rows_read: int
    rows_missed: int
    rows_pushed: int
    last_write_ms: int
    def __init__(self, name: _Optional[str] = ..., id: _Optional[int] = ..., rows_read: _Optional[int] = ..., rows_missed: _Optional[int] = ..., rows_pushed: _Optional[int] = ..., last_write_ms: _Optional[int] = ...) -> None: ...

class GetActivityRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetActivityResponse(_message.Message):
    __slots__ = ("time_ms", "processes", "tables", "latency_bounds_s")
    TIME_MS_FIELD_NUMBER: _ClassVar[int]
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    LATENCY_BOUNDS_S_FIELD_NUMBER: _ClassVar[int]
    time_ms: int
    processes: _containers.RepeatedCompositeFieldContainer[ProcessActivity]
    tables: _containers.RepeatedCompositeFieldContainer[TableActivity]
    latency_bounds_s: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, time_ms: _Optional[int] = ..., processes: _Optional[_Iterable[_Union[ProcessActivity, _Mapping]]] = ..., tables: _Optional[_Iterable[_Union[TableActivity, _Mapping]]] = ..., latency_bounds_s: _Optional[_Iterable[float]] = ...) -> None: ...

class GetHotKeysRequest(_message.Message):
    __slots__ = ("table", "k", "pushed")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    PUSHED_FIELD_NUMBER: _ClassVar[int]
    table: _common_pb2.TableRef
    k: int
    pushed: bool
    def __init__(self, table: _Optional[_Union[_common_pb2.TableRef, _Mapping]] = ..., k: _Optional[int] = ..., pushed: bool = ...) -> None: ...

class HotKey(_message.Message):
    __slots__ = ("key", "share", "shard")
    KEY_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    key: int
    share: float
    shard: int
    def __init__(self, key: _Optional[int] = ..., share: _Optional[float] = ..., shard: _Optional[int] = ...) -> None: ...

class GetHotKeysResponse(_message.Message):
    __slots__ = ("keys", "shard_shares", "sampled")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SHARD_SHARES_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedCompositeFieldContainer[HotKey]
    shard_shares: _containers.RepeatedScalarFieldContainer[float]
    sampled: int
    def __init__(self, keys: _Optional[_Iterable[_Union[HotKey, _Mapping]]] = ..., shard_shares: _Optional[_Iterable[float]] = ..., sampled: _Optional[int] = ...) -> None: ...
