from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ShardAddress(_message.Message):
    __slots__ = ("host", "port", "instance", "up", "stream_port")
    HOST_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    UP_FIELD_NUMBER: _ClassVar[int]
    STREAM_PORT_FIELD_NUMBER: _ClassVar[int]
    host: str
    port: int
    instance: str
    up: bool
    stream_port: int
    def __init__(self, host: _Optional[str] = ..., port: _Optional[int] = ..., instance: _Optional[str] = ..., up: bool = ..., stream_port: _Optional[int] = ...) -> None: ...

class GetShardMapRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetShardMapResponse(_message.Message):
    __slots__ = ("shards", "capabilities", "primary")
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    CAPABILITIES_FIELD_NUMBER: _ClassVar[int]
    PRIMARY_FIELD_NUMBER: _ClassVar[int]
    shards: _containers.RepeatedCompositeFieldContainer[ShardAddress]
    capabilities: _containers.RepeatedScalarFieldContainer[str]
    primary: str
    def __init__(self, shards: _Optional[_Iterable[_Union[ShardAddress, _Mapping]]] = ..., capabilities: _Optional[_Iterable[str]] = ..., primary: _Optional[str] = ...) -> None: ...

class ShardStatus(_message.Message):
    __slots__ = ("id", "up", "pid", "node", "device", "rows", "size_bytes", "log_bytes", "snapshot_ms", "problem", "rows_pushed", "rows_read")
    ID_FIELD_NUMBER: _ClassVar[int]
    UP_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    LOG_BYTES_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_MS_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    ROWS_PUSHED_FIELD_NUMBER: _ClassVar[int]
    ROWS_READ_FIELD_NUMBER: _ClassVar[int]
    id: int
    up: bool
    pid: int
    node: str
    device: str
    rows: int
    size_bytes: int
    log_bytes: int
    snapshot_ms: int
    problem: str
    rows_pushed: int
    rows_read: int
    def __init__(self, id: _Optional[int] = ..., up: bool = ..., pid: _Optional[int] = ..., node: _Optional[str] = ..., device: _Optional[str] = ..., rows: _Optional[int] = ..., size_bytes: _Optional[int] = ..., log_bytes: _Optional[int] = ..., snapshot_ms: _Optional[int] = ..., problem: _Optional[str] = ..., rows_pushed: _Optional[int] = ..., rows_read: _Optional[int] = ...) -> None: ...

class GetStatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetStatusResponse(_message.Message):
    __slots__ = ("version", "shards", "tables", "deterministic", "role", "lag_s", "primary")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    DETERMINISTIC_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    LAG_S_FIELD_NUMBER: _ClassVar[int]
    PRIMARY_FIELD_NUMBER: _ClassVar[int]
    version: str
    shards: _containers.RepeatedCompositeFieldContainer[ShardStatus]
    tables: int
    deterministic: bool
    role: str
    lag_s: float
    primary: str
    def __init__(self, version: _Optional[str] = ..., shards: _Optional[_Iterable[_Union[ShardStatus, _Mapping]]] = ..., tables: _Optional[int] = ..., deterministic: bool = ..., role: _Optional[str] = ..., lag_s: _Optional[float] = ..., primary: _Optional[str] = ...) -> None: ...
