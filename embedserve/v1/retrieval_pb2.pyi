from embedserve.v1 import common_pb2 as _common_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Metric(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    METRIC_UNSPECIFIED: _ClassVar[Metric]
    METRIC_DOT: _ClassVar[Metric]
    METRIC_COSINE: _ClassVar[Metric]
METRIC_UNSPECIFIED: Metric
METRIC_DOT: Metric
METRIC_COSINE: Metric

class KeyLists(_message.Message):
    __slots__ = ("keys", "packed_keys", "offsets", "packed_offsets")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PACKED_KEYS_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    PACKED_OFFSETS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[int]
    packed_keys: _common_pb2.Packed
    offsets: _containers.RepeatedScalarFieldContainer[int]
    packed_offsets: _common_pb2.Packed
    def __init__(self, keys: _Optional[_Iterable[int]] = ..., packed_keys: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ..., offsets: _Optional[_Iterable[int]] = ..., packed_offsets: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ...) -> None: ...

class TopKRequest(_message.Message):
    __slots__ = ("payload", "id", "table", "queries", "packed_queries", "query_count", "k", "metric", "projection", "exclude", "among", "timeout_ms", "max_staleness_s")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    PACKED_QUERIES_FIELD_NUMBER: _ClassVar[int]
    QUERY_COUNT_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    PROJECTION_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_FIELD_NUMBER: _ClassVar[int]
    AMONG_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    MAX_STALENESS_S_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    id: int
    table: _common_pb2.TableRef
    queries: _containers.RepeatedScalarFieldContainer[float]
    packed_queries: _common_pb2.Packed
    query_count: int
    k: int
    metric: Metric
    projection: str
    exclude: KeyLists
    among: KeyLists
    timeout_ms: int
    max_staleness_s: float
    def __init__(self, payload: _Optional[bytes] = ..., id: _Optional[int] = ..., table: _Optional[_Union[_common_pb2.TableRef, _Mapping]] = ..., queries: _Optional[_Iterable[float]] = ..., packed_queries: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ..., query_count: _Optional[int] = ..., k: _Optional[int] = ..., metric: _Optional[_Union[Metric, str]] = ..., projection: _Optional[str] = ..., exclude: _Optional[_Union[KeyLists, _Mapping]] = ..., among: _Optional[_Union[KeyLists, _Mapping]] = ..., timeout_ms: _Optional[int] = ..., max_staleness_s: _Optional[float] = ...) -> None: ...

class TopKResponse(_message.Message):
    __slots__ = ("payload", "id", "error", "width", "keys", "packed_keys", "scores", "packed_scores", "projection_version", "published_version")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PACKED_KEYS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    PACKED_SCORES_FIELD_NUMBER: _ClassVar[int]
    PROJECTION_VERSION_FIELD_NUMBER: _ClassVar[int]
    PUBLISHED_VERSION_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    id: int
    error: _common_pb2.Error
    width: int
    keys: _containers.RepeatedScalarFieldContainer[int]
    packed_keys: _common_pb2.Packed
    scores: _containers.RepeatedScalarFieldContainer[float]
    packed_scores: _common_pb2.Packed
    projection_version: int
    published_version: int
    def __init__(self, payload: _Optional[bytes] = ..., id: _Optional[int] = ..., error: _Optional[_Union[_common_pb2.Error, _Mapping]] = ..., width: _Optional[int] = ..., keys: _Optional[_Iterable[int]] = ..., packed_keys: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ..., scores: _Optional[_Iterable[float]] = ..., packed_scores: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ..., projection_version: _Optional[int] = ..., published_version: _Optional[int] = ...) -> None: ...
