"""The client's entry point, on asyncio. `blocking` makes the same calls without an event loop."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from types import TracebackType
from typing import Any, Literal, Self

from embedserve.client.advice import warn_of_lost_steps
from embedserve.client.connecting import connect
from embedserve.client.forks import forked_after_connecting
from embedserve.client.lookup import Lookup, Pooling
from embedserve.client.monitoring import fetch_activity
from embedserve.client.publishing import AsyncPublishing
from embedserve.client.pushing import operation_named
from embedserve.client.rows import Rows
from embedserve.client.table import AsyncTable
from embedserve.core.activity import Activity
from embedserve.core.definition import Rounding, TableDefinition, TableRef, define_table
from embedserve.core.dtypes import Array
from embedserve.core.errors import Error, InvalidArgument
from embedserve.core.gradients import checked_gradients
from embedserve.core.initializers import Initializer
from embedserve.core.inputs import as_keys
from embedserve.core.limits import MAX_TABLES
from embedserve.core.optimizers import Optimizer
from embedserve.core.reads import Missing
from embedserve.core.reports import ShardStatus, Snapshot, Status
from embedserve.core.scalars import as_flag, as_name
from embedserve.core.updates import REDUCTIONS, Operation, Update, checked_update
from embedserve.v1 import cluster_pb2, snapshots_pb2, tables_pb2
from embedserve.wire.addresses import DEFAULT_ADDRESS
from embedserve.wire.credentials import Credentials, Tls
from embedserve.wire.messages.definitions import decode_table, encode_table
from embedserve.wire.messages.purges import encode_purge
from embedserve.wire.messages.reports import decode_report
from embedserve.wire.runtime.event_loop import LoopRuntime
from embedserve.wire.runtime.interface import Runtime

_ROW_OPERATIONS = (Operation.ADD, Operation.SET, *REDUCTIONS, Operation.GRADIENTS)


class AsyncClient(AsyncPublishing):
    """A connection to an embedserve server, made at the first call.

    Rows go straight to the shards if they can be reached and `direct` allows, else through the
    gateway. Each call retries until its `timeout_s`, which defaults to the client's. Without
    `wait_for_server`, a server that has never answered is an error at once. `tls=True` trusts the
    public authorities; a `Tls` names others, or a client certificate.

    Given the addresses of followers and their primary, it reads from the first that is healthy, and
    sends changes to the primary. It takes no rows from a follower over `max_staleness_s` behind.
    """

    _runtime: Callable[[Credentials], Runtime] = LoopRuntime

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
        rows = connect(
            type(self)._runtime,
            address,
            timeout_s=timeout_s,
            token=token,
            tls=tls,
            direct=direct,
            wait_for_server=wait_for_server,
            max_staleness_s=max_staleness_s,
        )
        self._attach(rows)

    @property
    def is_direct(self) -> bool:
        """Whether rows have been going straight to the shards."""
        return self._session.is_direct

    async def create_table(
        self,
        name: str,
        dim: int,
        dtype: Any = "float32",
        *,
        key_limit: int | None = None,
        initializer: Initializer | None = None,
        padding_key: int | None = None,
        optimizer: Optimizer | None = None,
        rounding: Rounding | None = None,
        deterministic: bool | None = None,
        ttl_s: float | None = None,
        max_rows: int | None = None,
        min_count: int | None = None,
        exist_ok: bool = False,
        timeout_s: float | None = None,
    ) -> AsyncTable:
        """A new table, in the server's default mode unless `deterministic` says otherwise.

        A row is evicted `ttl_s` after its last write, or as the least recently written past
        `max_rows`. A key gets its row with its `min_count`th update, or with a `set`.
        `padding_key` reads as zeros, does not count in a bag's mean, and is never written.
        With "stochastic" `rounding`, small optimizer steps add up in half-precision rows too.
        With `exist_ok`, a table of this name will do if it has these settings, or was created with
        them. It is not changed.
        """
        policies: dict[str, Any] = {"ttl_s": ttl_s, "max_rows": max_rows, "min_count": min_count}
        fixed = name, dim, dtype, key_limit, initializer, padding_key
        table = encode_table(
            define_table(*fixed, optimizer=optimizer, rounding=rounding, **policies)
        )
        table.ClearField("deterministic")
        if deterministic is not None:
            table.deterministic = as_flag(deterministic, "deterministic")
        deadline = self._session.deadline(timeout_s)
        if padding_key is not None:
            await self._session.require("padding_key", deadline)
        if rounding == "stochastic":
            await self._session.require("rounding", deadline)
        reply = await self._session.call(
            "CreateTable",
            tables_pb2.CreateTableRequest(table=table, exist_ok=as_flag(exist_ok, "exist_ok")),
            tables_pb2.CreateTableResponse,
            deadline,
            repeatable=exist_ok,
        )
        created = self._session.learn(reply.table)
        if rounding is None:
            warn_of_lost_steps(created)
        return AsyncTable(self._rows, created)

    async def table(self, name: str, *, timeout_s: float | None = None) -> AsyncTable:
        """The table that has this name now."""
        reply = await self._session.call(
            "DescribeTable",
            tables_pb2.DescribeTableRequest(table=_named(name)._asdict()),
            tables_pb2.DescribeTableResponse,
            self._session.deadline(timeout_s),
        )
        return AsyncTable(self._rows, self._session.learn(reply.table))

    async def list_tables(self, *, timeout_s: float | None = None) -> list[TableDefinition]:
        deadline, kind = self._session.deadline(timeout_s), tables_pb2.ListTablesResponse
        listed = await self._session.on_primary_if_up(
            lambda session: session.call("ListTables", b"", kind, deadline), deadline
        )
        return [decode_table(table) for table in listed.tables]

    async def drop_table(
        self, name: str, *, missing_ok: bool = False, timeout_s: float | None = None
    ) -> None:
        await self._session.call(
            "DropTable",
            tables_pb2.DropTableRequest(table=_named(name)._asdict(), missing_ok=bool(missing_ok)),
            tables_pb2.DropTableResponse,
            self._session.deadline(timeout_s),
            repeatable=missing_ok,
        )
        self._session.forget(name)

    async def purge(self, table: Any, keys: Any, *, timeout_s: float | None = None) -> None:
        """Delete rows for good: on return no file of the server holds them, snapshots included.

        `table` is a name or a handle. It costs a checkpoint, so give many keys at once.
        """
        has_handle = hasattr(table, "definition")  # of either kind of client
        ref = table.definition.ref._replace(version=0) if has_handle else _named(table)
        request = encode_purge(ref, as_keys(TableDefinition(ref.name, 1), keys).reshape(-1))
        deadline = self._session.deadline(timeout_s)
        await self._session.require("purge", deadline)
        await self._session.call("Purge", request, tables_pb2.PurgeResponse, deadline)

    async def get_many(
        self,
        keys: Mapping[str, Any],
        *,
        missing: Missing = "initial",
        return_version: bool = False,
        timeout_s: float | None = None,
    ) -> Any:
        """The rows of each table's keys, by table name, in one round trip. No publish splits them.

        With `return_version` the result is a pair: those, and by name what `publish` returned for
        each table's rows, or 0.
        """
        by_name = dict(_items(keys))
        if return_version:
            lookups = {_named(name): Lookup(batch, missing) for name, batch in by_name.items()}
            return await self._read_many(lookups, timeout_s), _published_versions(lookups)
        refs, batches = list(map(_named, by_name)), list(by_name.values())
        return dict(
            zip(by_name, await self._rows.get(refs, batches, missing, timeout_s), strict=True)
        )

    async def pool_many(
        self,
        bags: Mapping[str, tuple[Any, ...]],
        mode: Literal["sum", "mean"] = "sum",
        *,
        include_last_offset: bool = False,
        missing: Literal["initial", "zeros"] = "initial",
        return_version: bool = False,
        timeout_s: float | None = None,
    ) -> Any:
        """`get_many` with `pool`, for each table's (keys, offsets) or (keys, offsets, weights)."""
        named = _batches(bags, "keys, offsets[, weights]", range(2, 4))
        lookups = {
            ref: Pooling(
                keys,
                missing,
                offsets=offsets,
                weights=weights[0] if weights else None,
                mode=mode,
                include_last_offset=include_last_offset,
            )
            for ref, (keys, offsets, *weights) in named
        }
        rows = await self._read_many(lookups, timeout_s)
        return (rows, _published_versions(lookups)) if return_version else rows

    async def push_many(
        self,
        batches: Mapping[str, tuple[Any, ...]],
        operation: str = "add",
        *,
        alpha: float = 1.0,
        mode: Literal["sum", "mean"] | None = None,
        include_last_offset: bool = False,
        lr: float | Mapping[str, float] | None = None,
        timeout_s: float | None = None,
    ) -> None:
        """Push each table's (keys, values) in one round trip: "add", "set" or a reduction.

        Or "gradients", whose batches may go on with offsets and weights, as `apply_gradients` does.
        `lr` is then one rate for all, or a rate by table name. A table without one takes its own.
        """
        chosen = operation_named(operation, _ROW_OPERATIONS, "operation")
        if lr is not None and chosen is not Operation.GRADIENTS:
            raise InvalidArgument(f"{chosen} takes no lr")
        if chosen is Operation.GRADIENTS and alpha == 1:
            named = _batches(batches, "keys, gradients[, offsets[, weights]]", range(2, 5))
            rates = _rates(lr, batches)
            if rates:
                await self._session.require("lr", self._session.deadline(timeout_s))

            def build(table: TableDefinition, *batch: Any) -> Update:
                return checked_gradients(
                    table,
                    *batch,
                    mode=mode,
                    include_last_offset=include_last_offset,
                    lr=rates.get(table.name),
                )
        elif mode is None:
            named = _batches(batches, "keys, values", range(2, 3))

            def build(table: TableDefinition, *batch: Any) -> Update:
                return checked_update(table, chosen, *batch, alpha=alpha)
        else:
            raise InvalidArgument("a mode goes with gradients only, and alpha with add only")
        await self._rows.push(
            lambda: [build(self._session.current(ref), *batch) for ref, batch in named],
            timeout_s,
            by_name=True,
        )

    async def status(self, *, timeout_s: float | None = None) -> Status:
        deadline, kind = self._session.deadline(timeout_s), cluster_pb2.GetStatusResponse
        reply = await self._session.call("GetStatus", b"", kind, deadline)
        shards = [decode_report(ShardStatus, shard) for shard in reply.shards]
        lag_s = reply.lag_s if reply.HasField("lag_s") else None
        following = reply.role or "primary", lag_s, reply.primary or None
        return Status(reply.version, shards, reply.tables, reply.deterministic, *following)

    async def activity(self, *, timeout_s: float | None = None) -> Activity:
        """Running totals of each process and each table. Subtract an earlier one to get rates."""
        return await fetch_activity(self._session, timeout_s)

    async def capabilities(self, *, timeout_s: float | None = None) -> frozenset[str]:
        """What the server has that earlier ones lack. cluster.proto lists the names."""
        deadline, kind = self._session.deadline(timeout_s), cluster_pb2.GetShardMapResponse
        return frozenset(
            (await self._session.call("GetShardMap", b"", kind, deadline)).capabilities
        )

    async def snapshot(
        self, name: str, tables: Iterable[str] | None = None, *, timeout_s: float | None = None
    ) -> Snapshot:
        """Save `tables`, or all, under `name`, while serving. It is kept until dropped."""
        name, names = as_name(name, "a snapshot's name"), _table_names(tables)
        deadline = self._session.deadline(timeout_s)
        if names:
            await self._session.require("snapshot_tables", deadline)
        reply = await self._session.call(
            "CreateSnapshot",
            snapshots_pb2.CreateSnapshotRequest(name=name, tables=names),
            snapshots_pb2.CreateSnapshotResponse,
            deadline,
            repeatable=False,
        )
        return decode_report(Snapshot, reply.snapshot)

    async def list_snapshots(self, *, timeout_s: float | None = None) -> list[Snapshot]:
        deadline, kind = self._session.deadline(timeout_s), snapshots_pb2.ListSnapshotsResponse
        listed = await self._session.call("ListSnapshots", b"", kind, deadline)
        return [decode_report(Snapshot, snapshot) for snapshot in listed.snapshots]

    async def restore(
        self, name: str, tables: Iterable[str] | None = None, *, timeout_s: float | None = None
    ) -> None:
        """Roll `tables`, or all of the snapshot's, back. Their earlier writers are shut out."""
        names, deadline = _table_names(tables), self._session.deadline(timeout_s)
        await self._session.call(
            "RestoreSnapshot",
            snapshots_pb2.RestoreSnapshotRequest(
                name=as_name(name, "a snapshot's name"), tables=names
            ),
            snapshots_pb2.RestoreSnapshotResponse,
            deadline,
            repeatable=False,
        )
        with suppress(Error):  # the restore is done, and a stale catalog mends itself
            await self._session.refresh(deadline)

    async def drop_snapshot(self, name: str, *, timeout_s: float | None = None) -> None:
        await self._session.call(
            "DropSnapshot",
            snapshots_pb2.DropSnapshotRequest(name=as_name(name, "a snapshot's name")),
            snapshots_pb2.DropSnapshotResponse,
            self._session.deadline(timeout_s),
            repeatable=False,
        )

    async def close(self) -> None:
        """Wait for any pushes that writers still have on their way, then disconnect."""
        try:
            if not (self._session.closed or forked_after_connecting()):
                await self._rows.flush()
        finally:
            await self._session.close()

    def _attach(self, rows: Rows) -> None:
        self._session, self._rows = rows.session, rows

    async def _read_many(
        self, lookups: Mapping[TableRef, Lookup], timeout_s: float | None
    ) -> dict[str, Array]:
        results = await self._rows.read(lookups, timeout_s)
        return {ref.name: result.rows for ref, result in zip(lookups, results, strict=True)}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            await self.close()
        elif isinstance(error, Exception | SystemExit):
            with suppress(Error):  # the first error is the one to see
                await self.close()
        else:
            await self._session.close()  # an interrupt does not wait


def _named(name: str) -> TableRef:
    return _checked_name(name) if type(name) is str else _checked_name.__wrapped__(name)


@lru_cache(MAX_TABLES)
def _checked_name(name: str) -> TableRef:
    return TableRef(as_name(name, "a table's name"))


def _published_versions(lookups: Mapping[TableRef, Lookup]) -> dict[str, int]:
    return {ref.name: each.table.published_version for ref, each in lookups.items() if each.table}


def _table_names(tables: Iterable[str] | None) -> list[str]:
    """Empty for None, which means all."""
    names = [_named(table).name for table in tables] if isinstance(tables, Iterable) else []
    if isinstance(tables, str) or (tables is not None and not names):
        raise InvalidArgument(f"tables must be a list of names, or None; got {tables!r}")
    return names


def _items(by_table: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
    if not isinstance(by_table, Mapping):
        raise InvalidArgument(f"expected a mapping by table name; got {type(by_table).__name__}")
    return by_table.items()


def _rates(
    lr: float | Mapping[str, float] | None, batches: Mapping[str, Any]
) -> Mapping[str, float]:
    if not isinstance(lr, Mapping):
        return {} if lr is None else dict.fromkeys(batches, lr)
    if stray := lr.keys() - batches.keys():
        raise InvalidArgument(f"lr names table {stray.pop()!r}, which has no batch in this call")
    return lr


def _batches(by_table: Mapping[str, Any], form: str, lengths: range) -> list[tuple[TableRef, Any]]:
    named = [(_named(name), batch) for name, batch in _items(by_table)]
    for ref, batch in named:
        if not isinstance(batch, tuple | list) or len(batch) not in lengths:
            raise InvalidArgument(f"table {ref.name!r}: a batch must be a tuple ({form})")
    return named
