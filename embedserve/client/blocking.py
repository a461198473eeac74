"""`Client`, `Table` and `Writer`: the asynchronous classes' calls, run to their end."""

from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from embedserve.client.client import AsyncClient
from embedserve.client.pushing import AsyncPushing
from embedserve.client.rows import Rows
from embedserve.client.session import Session
from embedserve.client.table import AsyncTable
from embedserve.client.writer import AsyncWriter
from embedserve.core.definition import TableDefinition
from embedserve.wire.addresses import DEFAULT_ADDRESS
from embedserve.wire.credentials import Tls
from embedserve.wire.runtime.threads import ThreadRuntime, run

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")


def _returning(
    wrap: Callable[[T], U], method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]
) -> Callable[Concatenate[Any, P], U]:
    @wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> U:
        return wrap(run(method(self._inner, *args, **kwargs)))

    return call


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    @wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run(method(self._inner, *args, **kwargs))

    return call


def _iterating(
    method: Callable[Concatenate[Any, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Any, P], Iterator[T]]:
    @wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        items = method(self._inner, *args, **kwargs)
        try:
            while True:
                yield run(items.asend(None))
        except StopAsyncIteration:
            return
        finally:
            run(items.aclose())

    return call


class _Pushing:
    add = _blocking(AsyncPushing.add)
    set = _blocking(AsyncPushing.set)
    delete = _blocking(AsyncPushing.delete)
    reduce = _blocking(AsyncPushing.reduce)
    add_elements = _blocking(AsyncPushing.add_elements)
    set_elements = _blocking(AsyncPushing.set_elements)
    transform_in_place = _blocking(AsyncPushing.transform_in_place)
    apply_gradients = _blocking(AsyncPushing.apply_gradients)
    set_state = _blocking(AsyncPushing.set_state)


class Writer(_Pushing):
    __doc__ = AsyncWriter.__doc__

    def __init__(self, inner: AsyncWriter) -> None:
        self._inner = run(inner.__aenter__())

    flush = _blocking(AsyncWriter.flush)
    close = _blocking(AsyncWriter.close)
    __exit__ = _blocking(AsyncWriter.__aexit__)

    def __enter__(self) -> Self:
        return self

    @property
    def step(self) -> int | None:
        return self._inner.step


def _opening(
    method: Callable[Concatenate[Any, P], AsyncWriter],
) -> Callable[Concatenate[Any, P], Writer]:
    @wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Writer:
        return Writer(method(self._inner, *args, **kwargs))

    return call


class Table(_Pushing):
    __doc__ = AsyncTable.__doc__

    def __init__(self, inner: AsyncTable) -> None:
        self._inner = inner

    get = _blocking(AsyncTable.get)
    pool = _blocking(AsyncTable.pool)
    top_k = _blocking(AsyncTable.top_k)
    scan = _iterating(AsyncTable.scan)
    changes = _iterating(AsyncTable.changes)
    contains = _blocking(AsyncTable.contains)
    count = _blocking(AsyncTable.count)
    digest = _blocking(AsyncTable.digest)
    hot_keys = _blocking(AsyncTable.hot_keys)
    writer = _opening(AsyncTable.writer)
    groups = _blocking(AsyncTable.groups)
    drop_group = _blocking(AsyncTable.drop_group)
    set_projection = _blocking(AsyncTable.set_projection)
    projections = _blocking(AsyncTable.projections)
    drop_projection = _blocking(AsyncTable.drop_projection)
    describe = _blocking(AsyncTable.describe)
    alter = _blocking(AsyncTable.alter)
    rename = _blocking(AsyncTable.rename)
    drop = _blocking(AsyncTable.drop)

    def __repr__(self) -> str:
        return repr(self._inner)

    @property
    def name(self) -> str:
        return self._inner.name

    @property
    def dim(self) -> int:
        return self.definition.dim

    @property
    def dtype(self) -> str:
        return self.definition.dtype

    @property
    def definition(self) -> TableDefinition:
        return self._inner.definition


class _ThreadedClient(AsyncClient):
    _runtime = ThreadRuntime


class Client:
    __doc__ = f"{AsyncClient.__doc__}\n    It is safe to share between threads.\n"

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        timeout_s: float = 30,
        token: str | None = None,
        tls: Tls | bool | None = None,
        direct: bool = True,
        wait_for_server: bool = True,
        max_staleness_s: float | None = None,
    ) -> None:
        self._inner = _ThreadedClient(
            address,
            timeout_s=timeout_s,
            token=token,
            tls=tls,
            direct=direct,
            wait_for_server=wait_for_server,
            max_staleness_s=max_staleness_s,
        )

    create_table = _returning(Table, AsyncClient.create_table)
    table = _returning(Table, AsyncClient.table)
    list_tables = _blocking(AsyncClient.list_tables)
    drop_table = _blocking(AsyncClient.drop_table)
    purge = _blocking(AsyncClient.purge)
    get_many = _blocking(AsyncClient.get_many)
    pool_many = _blocking(AsyncClient.pool_many)
    push_many = _blocking(AsyncClient.push_many)
    publish = _blocking(AsyncClient.publish)
    rollback = _blocking(AsyncClient.rollback)
    prune = _blocking(AsyncClient.prune)
    list_models = _blocking(AsyncClient.list_models)
    capabilities = _blocking(AsyncClient.capabilities)
    activity = _blocking(AsyncClient.activity)
    status = _blocking(AsyncClient.status)
    snapshot = _blocking(AsyncClient.snapshot)
    list_snapshots = _blocking(AsyncClient.list_snapshots)
    restore = _blocking(AsyncClient.restore)
    drop_snapshot = _blocking(AsyncClient.drop_snapshot)
    close = _blocking(AsyncClient.close)
    __exit__ = _blocking(AsyncClient.__aexit__)

    def __enter__(self) -> Self:
        return self

    @property
    def is_direct(self) -> bool:
        return self._inner.is_direct


def client_of(session: Session) -> Client:
    """A `Client` that reaches its server in the session's own way."""
    client = Client.__new__(Client)
    client._inner = _ThreadedClient.__new__(_ThreadedClient)
    client._inner._attach(Rows(session))
    return client
