"""The client of embedserve. Importing it loads none of torch, Ray and Numba."""

from embedserve.client.blocking import Client, Table, Writer
from embedserve.client.client import AsyncClient
from embedserve.client.table import AsyncTable
from embedserve.client.writer import AsyncWriter
from embedserve.core.activity import Activity, HotKey, HotKeys
from embedserve.core.allocator import tune_allocator
from embedserve.core.definition import Projection, TableDefinition
from embedserve.core.errors import (
    AlreadyExists,
    DataLoss,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    Incomplete,
    Internal,
    InvalidArgument,
    MissingKey,
    NotFound,
    OutcomeUnknown,
    Overloaded,
    PermissionDenied,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
)
from embedserve.core.feed import Change
from embedserve.core.initializers import Normal, Uniform
from embedserve.core.optimizers import SGD, Adagrad, Adam, RowwiseAdagrad
from embedserve.core.publishing import Model
from embedserve.core.reports import GroupStatus, ShardStatus, Snapshot, Status
from embedserve.core.text_keys import hash_keys
from embedserve.core.version import __version__
from embedserve.embedded.opening import open as open
from embedserve.wire.credentials import Tls

# Without `open`, so that `import *` does not hide the built-in one.
__all__ = [
    "SGD",
    "Activity",
    "Adagrad",
    "Adam",
    "AlreadyExists",
    "AsyncClient",
    "AsyncTable",
    "AsyncWriter",
    "Change",
    "Client",
    "DataLoss",
    "DeadlineExceeded",
    "Error",
    "FailedPrecondition",
    "GroupStatus",
    "HotKey",
    "HotKeys",
    "Incomplete",
    "Internal",
    "InvalidArgument",
    "MissingKey",
    "Model",
    "Normal",
    "NotFound",
    "OutcomeUnknown",
    "Overloaded",
    "PermissionDenied",
    "Projection",
    "ResourceExhausted",
    "RowwiseAdagrad",
    "ShardStatus",
    "Snapshot",
    "Status",
    "Table",
    "TableDefinition",
    "Tls",
    "Unauthenticated",
    "Unavailable",
    "Uniform",
    "Writer",
    "__version__",
    "hash_keys",
    "tune_allocator",
]
