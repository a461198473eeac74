from embedserve.v1 import common_pb2 as _common_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Rounding(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ROUNDING_UNSPECIFIED: _ClassVar[Rounding]
    ROUNDING_NEAREST: _ClassVar[Rounding]
    ROUNDING_STOCHASTIC: _ClassVar[Rounding]
ROUNDING_UNSPECIFIED: Rounding
ROUNDING_NEAREST: Rounding
ROUNDING_STOCHASTIC: Rounding

class Table(_message.Message):
    __slots__ = ("name", "dim", "dtype", "key_limit", "normal", "uniform", "deterministic", "optimizer", "ttl_s", "max_rows", "min_count", "padding_key", "rounding", "id", "version", "projections", "restored_version", "published_version", "model", "adopted_id")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIM_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    KEY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    NORMAL_FIELD_NUMBER: _ClassVar[int]
    UNIFORM_FIELD_NUMBER: _ClassVar[int]
    DETERMINISTIC_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    TTL_S_FIELD_NUMBER: _ClassVar[int]
    MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
    MIN_COUNT_FIELD_NUMBER: _ClassVar[int]
    PADDING_KEY_FIELD_NUMBER: _ClassVar[int]
    ROUNDING_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PROJECTIONS_FIELD_NUMBER: _ClassVar[int]
    RESTORED_VERSION_FIELD_NUMBER: _ClassVar[int]
    PUBLISHED_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ADOPTED_ID_FIELD_NUMBER: _ClassVar[int]
    name: str
    dim: int
    dtype: _common_pb2.DataType
    key_limit: int
    normal: Normal
    uniform: Uniform
    deterministic: bool
    optimizer: Optimizer
    ttl_s: float
    max_rows: int
    min_count: int
    padding_key: int
    rounding: Rounding
    id: int
    version: int
    projections: _containers.RepeatedCompositeFieldContainer[Projection]
    restored_version: int
    published_version: int
    model: str
    adopted_id: int
    def __init__(self, name: _Optional[str] = ..., dim: _Optional[int] = ..., dtype: _Optional[_Union[_common_pb2.DataType, str]] = ..., key_limit: _Optional[int] = ..., normal: _Optional[_Union[Normal, _Mapping]] = ..., uniform: _Optional[_Union[Uniform, _Mapping]] = ..., deterministic: bool = ..., optimizer: _Optional[_Union[Optimizer, _Mapping]] = ..., ttl_s: _Optional[float] = ..., max_rows: _Optional[int] = ..., min_count: _Optional[int] = ..., padding_key: _Optional[int] = ..., rounding: _Optional[_Union[Rounding, str]] = ..., id: _Optional[int] = ..., version: _Optional[int] = ..., projections: _Optional[_Iterable[_Union[Projection, _Mapping]]] = ..., restored_version: _Optional[int] = ..., published_version: _Optional[int] = ..., model: _Optional[str] = ..., adopted_id: _Optional[int] = ...) -> None: ...

class Normal(_message.Message):
    __slots__ = ("mean", "std", "seed")
    MEAN_FIELD_NUMBER: _ClassVar[int]
    STD_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    mean: float
    std: float
    seed: int
    def __init__(self, mean: _Optional[float] = ..., std: _Optional[float] = ..., seed: _Optional[int] = ...) -> None: ...

class Uniform(_message.Message):
    __slots__ = ("low", "high", "seed")
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    low: float
    high: float
    seed: int
    def __init__(self, low: _Optional[float] = ..., high: _Optional[float] = ..., seed: _Optional[int] = ...) -> None: ...

class Optimizer(_message.Message):
    __slots__ = ("kind", "lr", "weight_decay", "eps", "betas")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[Optimizer.Kind]
        KIND_SGD: _ClassVar[Optimizer.Kind]
        KIND_ADAGRAD: _ClassVar[Optimizer.Kind]
        KIND_ROWWISE_ADAGRAD: _ClassVar[Optimizer.Kind]
        KIND_ADAM: _ClassVar[Optimizer.Kind]
    KIND_UNSPECIFIED: Optimizer.Kind
    KIND_SGD: Optimizer.Kind
    KIND_ADAGRAD: Optimizer.Kind
    KIND_ROWWISE_ADAGRAD: Optimizer.Kind
    KIND_ADAM: Optimizer.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    BETAS_FIELD_NUMBER: _ClassVar[int]
    kind: Optimizer.Kind
    lr: float
    weight_decay: float
    eps: float
    betas: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, kind: _Optional[_Union[Optimizer.Kind, str]] = ..., lr: _Optional[float] = ..., weight_decay: _Optional[float] = ..., eps: _Optional[float] = ..., betas: _Optional[_Iterable[float]] = ...) -> None: ...

class Projection(_message.Message):
    __slots__ = ("name", "dim", "version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIM_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    dim: int
    version: int
    def __init__(self, name: _Optional[str] = ..., dim: _Optional[int] = ..., version: _Optional[int] = ...) -> None: ...

class Group(_message.Message):
    __slots__ = ("name", "world_size", "next_steps", "left", "missing", "epoch")
    NAME_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    NEXT_STEPS_FIELD_NUMBER: _ClassVar[int]
    LEFT_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    name: str
    world_size: int
    next_steps: _containers.RepeatedScalarFieldContainer[int]
    left: _containers.RepeatedScalarFieldContainer[int]
    missing: _containers.RepeatedScalarFieldContainer[int]
    epoch: int
    def __init__(self, name: _Optional[str] = ..., world_size: _Optional[int] = ..., next_steps: _Optional[_Iterable[int]] = ..., left: _Optional[_Iterable[int]] = ..., missing: _Optional[_Iterable[int]] = ..., epoch: _Optional[int] = ...) -> None: ...

class CreateTableRequest(_message.Message):
    __slots__ = ("table", "exist_ok")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    EXIST_OK_FIELD_NUMBER: _ClassVar[int]
    table: Table
    exist_ok: bool
    def __init__(self, table: _Optional[_Union[Table, _Mapping]] = ..., exist_ok: bool = ...) -> None: ...

class CreateTableResponse(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: Table
    def __init__(self, table: _Optional[_Union[Table, _Mapping]] = ...) -> None: ...

class DescribeTableRequest(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: _common_pb2.TableRef
    def __init__(self, table: _Optional[_Union[_common_pb2.TableRef, _Mapping]] = ...) -> None: ...

class DescribeTableResponse(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: Table
    def __init__(self, table: _Optional[_Union[Table, _Mapping]] = ...) -> None: ...

class ListTablesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListTablesResponse(_message.Message):
    __slots__ = ("tables", "catalog_version")
    TABLES_FIELD_NUMBER: _ClassVar[int]
    CATALOG_VERSION_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedCompositeFieldContainer[Table]
    catalog_version: int
    def __init__(self, tables: _Optional[_Iterable[_Union[Table, _Mapping]]] = ..., catalog_version: _Optional[int] = ...) -> None: ...

class AlterTableRequest(_message.Message):
    __slots__ = ("table", "deterministic", "lr", "weight_decay", "ttl_s", "max_rows", "min_count", "optimizer", "rounding")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    DETERMINISTIC_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    TTL_S_FIELD_NUMBER: _ClassVar[int]
    MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
    MIN_COUNT_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    ROUNDING_FIELD_NUMBER: _ClassVar[int]
    table: _common_pb2.TableRef
    deterministic: bool
    lr: float
    weight_decay: float
    ttl_s: float
    max_rows: int
    min_count: int
    optimizer: Optimizer
    rounding: Rounding
    def __init__(self, table: _Optional[_Union[_common_pb2.TableRef, _Mapping]] = ..., deterministic: bool = ..., lr: _Optional[float] = ..., weight_decay: _Optional[float] = ..., ttl_s: _Optional[float] = ..., max_rows: _Optional[int] = ..., min_count: _Optional[int] = ..., optimizer: _Optional[_Union[Optimizer, _Mapping]] = ..., rounding: _Optional[_Union[Rounding, str]] = ...) -> None: ...

class AlterTableResponse(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: Table
    def __init__(self, table: _Optional[_Union[Table, _Mapping]] = ...) -> None: ...

class RenameTableRequest(_message.Message):
    __slots__ = ("table", "name", "replace")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    table: _common_pb2.TableRef
    name: str
    replace: bool
    def __init__(self, table: _Optional[_Union[_common_pb2.TableRef, _Mapping]] = ..., name: _Optional[str] = ..., replace: bool = ...) -> None: ...

class RenameTableResponse(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: Table
    def __init__(self, table: _Optional[_Union[Table, _Mapping]] = ...) -> None: ...

class DropTableRequest(_message.Message):
    __slots__ = ("table", "missing_ok")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    MISSING_OK_FIELD_NUMBER: _ClassVar[int]
    table: _common_pb2.TableRef
    missing_ok: bool
    def __init__(self, table: _Optional[_Union[_common_pb2.TableRef, _Mapping]] = ..., missing_ok: bool = ...) -> None: ...

class DropTableResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CountRequest(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: _common_pb2.TableRef
    def __init__(self, table: _Optional[_Union[_common_pb2.TableRef, _Mapping]] = ...) -> None: ...

class CountResponse(_message.Message):
    __slots__ = ("rows",)
    ROWS_FIELD_NUMBER: _ClassVar[int]
    rows: int
    def __init__(self, rows: _Optional[int] = ...) -> None: ...

class DigestRequest(_message.Message):
    __slots__ = ("table", "state")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    table: _common_pb2.TableRef
    state: bool
    def __init__(self, table: _Optional[_Union[_common_pb2.TableRef, _Mapping]] = ..., state: bool = ...) -> None: ...

class DigestResponse(_message.Message):
    __slots__ = ("digest",)
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    digest: str
    def __init__(self, digest: _Optional[str] = ...) -> None: ...

class SetProjectionRequest(_message.Message):
    __slots__ = ("payload", "table", "name", "matrix", "packed_matrix")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    MATRIX_FIELD_NUMBER: _ClassVar[int]
    PACKED_MATRIX_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    table: _common_pb2.TableRef
    name: str
    matrix: _containers.RepeatedScalarFieldContainer[float]
    packed_matrix: _common_pb2.Packed
    def __init__(self, payload: _Optional[bytes] = ..., table: _Optional[_Union[_common_pb2.TableRef, _Mapping]] = ..., name: _Optional[str] = ..., matrix: _Optional[_Iterable[float]] = ..., packed_matrix: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ...) -> None: ...

class SetProjectionResponse(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: Table
    def __init__(self, table: _Optional[_Union[Table, _Mapping]] = ...) -> None: ...

class DropProjectionRequest(_message.Message):
    __slots__ = ("table", "name")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    table: _common_pb2.TableRef
    name: str
    def __init__(self, table: _Optional[_Union[_common_pb2.TableRef, _Mapping]] = ..., name: _Optional[str] = ...) -> None: ...

class DropProjectionResponse(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: Table
    def __init__(self, table: _Optional[_Union[Table, _Mapping]] = ...) -> None: ...

class ListGroupsRequest(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: _common_pb2.TableRef
    def __init__(self, table: _Optional[_Union[_common_pb2.TableRef, _Mapping]] = ...) -> None: ...

class ListGroupsResponse(_message.Message):
    __slots__ = ("groups",)
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    groups: _containers.RepeatedCompositeFieldContainer[Group]
    def __init__(self, groups: _Optional[_Iterable[_Union[Group, _Mapping]]] = ...) -> None: ...

class DropGroupRequest(_message.Message):
    __slots__ = ("table", "name")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    table: _common_pb2.TableRef
    name: str
    def __init__(self, table: _Optional[_Union[_common_pb2.TableRef, _Mapping]] = ..., name: _Optional[str] = ...) -> None: ...

class DropGroupResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PurgeRequest(_message.Message):
    __slots__ = ("payload", "table", "keys", "packed_keys")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PACKED_KEYS_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    table: _common_pb2.TableRef
    keys: _containers.RepeatedScalarFieldContainer[int]
    packed_keys: _common_pb2.Packed
    def __init__(self, payload: _Optional[bytes] = ..., table: _Optional[_Union[_common_pb2.TableRef, _Mapping]] = ..., keys: _Optional[_Iterable[int]] = ..., packed_keys: _Optional[_Union[_common_pb2.Packed, _Mapping]] = ...) -> None: ...

class PurgeResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
