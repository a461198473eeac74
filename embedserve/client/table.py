"""A handle on one table."""

from collections.abc import AsyncGenerator, Awaitable
from typing import Any, Literal, TypeVar

from google.protobuf.message import Message

from embedserve.client.advice import warn_of_lost_steps
from embedserve.client.changes import as_cursor, read_changes
from embedserve.client.lookup import Lookup, Pooling, as_projection_name
from embedserve.client.monitoring import fetch_hot_keys
from embedserve.client.pushing import AsyncPushing, Build
from embedserve.client.retrieval import TopK, fetch_top_k
from embedserve.client.rows import Rows
from embedserve.client.scan import scan_pages
from embedserve.client.writer import AsyncWriter
from embedserve.core.activity import HotKeys
from embedserve.core.definition import Projection, Rounding, TableDefinition, TableRef, altered
from embedserve.core.dtypes import Array, Mask
from embedserve.core.errors import InvalidArgument
from embedserve.core.feed import Change, FeedRequest
from embedserve.core.limits import DEFAULT_WINDOW, MAX_STEPS_AHEAD
from embedserve.core.optimizers import Optimizer
from embedserve.core.reads import Missing
from embedserve.core.reports import GroupStatus
from embedserve.core.retrieval import Metric
from embedserve.core.scalars import as_integer, as_name
from embedserve.core.tickets import Membership
from embedserve.core.updates import as_matrix
from embedserve.v1 import tables_pb2
from embedserve.wire.messages.definitions import encode_changes
from embedserve.wire.messages.payload import PayloadLayout
from embedserve.wire.messages.reports import decode_report

M = TypeVar("M", bound=Message)


class AsyncTable(AsyncPushing):
    """Bound to the table's id: if the table is dropped, calls fail even when its name is reused."""

    def __init__(self, rows: Rows, definition: TableDefinition) -> None:
        self._rows, self._session = rows, rows.session
        self._ref = TableRef(definition.name, definition.id)
        self._first_seen = definition

    def __repr__(self) -> str:
        return f"<table {self.name!r}: {self.dim} x {self.dtype}>"

    @property
    def name(self) -> str:
        return self._ref.name

    @property
    def dim(self) -> int:
        return self.definition.dim

    @property
    def dtype(self) -> str:
        return self.definition.dtype

    @property
    def definition(self) -> TableDefinition:
        """The definition as this client last saw it. `describe` asks the server."""
        return self._session.catalog.by_id.get(self._ref.id, self._first_seen)

    async def get(
        self,
        keys: Any,
        *,
        missing: Missing = "initial",
        projection: str | None = None,
        return_found: bool = False,
        return_version: bool = False,
        timeout_s: float | None = None,
    ) -> Any:
        """The rows, or their `projection`, as a NumPy array of shape `keys.shape + (dim,)`.

        A key without a row reads as its "initial" value, as "zeros", or is an "error". With
        `return_found` or `return_version` the result is a tuple: the rows, then the mask of the
        keys that have one, then the version of the matrix that made the projected rows.
        """
        if projection is None and not (return_found or return_version):
            return (await self._rows.get((self._ref,), (keys,), missing, timeout_s))[0]
        lookup = Lookup(keys, missing, projection, bool(return_found))
        (result,) = await self._rows.read({self._ref: lookup}, timeout_s)
        if not (return_found or return_version):
            return result.rows
        extras: list[Any] = [result.found] if return_found else []
        extras += [result.projection_version] if return_version else []
        return result.rows, *extras

    async def pool(
        self,
        keys: Any,
        offsets: Any = None,
        mode: Literal["sum", "mean"] = "sum",
        weights: Any = None,
        include_last_offset: bool = False,
        *,
        missing: Literal["initial", "zeros"] = "initial",
        projection: str | None = None,
        timeout_s: float | None = None,
    ) -> Array:
        """One float32 row a bag, as `torch.nn.functional.embedding_bag` gives; zeros if empty.

        Flat `keys` are divided into bags at `offsets`. Without those, keys are (bags, keys a bag).
        """
        pooling = Pooling(
            keys,
            missing,
            projection,
            offsets=offsets,
            weights=weights,
            mode=mode,
            include_last_offset=include_last_offset,
        )
        (result,) = await self._rows.read({self._ref: pooling}, timeout_s)
        return result.rows

    async def top_k(
        self,
        queries: Any,
        k: int = 100,
        metric: Metric = "dot",
        projection: str | None = None,
        exclude: Any = None,
        among: Any = None,
        *,
        return_version: bool = False,
        timeout_s: float | None = None,
    ) -> tuple[Any, ...]:
        """The int64 keys and float32 scores of the best rows: exact, best first, ties by key.

        `queries` is (dim,) or (q, dim), and both results are (k,) or (q, k), shorter if too few
        rows qualify. Keys in `exclude` are left out, and with `among` only its keys are scored.
        Each is one list for all queries, or a list for each. A query with fewer results than
        another ends with key -1 and score -inf. `return_version` adds what `publish` returned for
        these rows, or 0.
        """
        call = TopK(queries, k, metric, projection, exclude, among)
        found = await fetch_top_k(self._session, self._ref, call, timeout_s)
        return found if return_version else found[:2]

    def scan(
        self, *, projection: str | None = None, state: bool = False, timeout_s: float | None = None
    ) -> AsyncGenerator[tuple[Array, ...], None]:
        """Yield (keys, rows), or with `state` (keys, rows, state), a few MiB at a time.

        Each row comes once, in no set order, as its shard had it at one moment. Keys are int64.
        """
        name = "" if projection is None else as_projection_name(projection)
        return scan_pages(self._session, self.definition, name, bool(state), timeout_s)

    def changes(
        self,
        cursor: str | None = None,
        *,
        projection: str | None = None,
        follow: bool = False,
        timeout_s: float | None = None,
    ) -> AsyncGenerator[Change, None]:
        """Yield what has changed since `cursor`, a few MiB at a time; without one, all rows.

        Whoever applies each `Change` ends with exactly the table, or its `projection`. It ends once
        it has given all that was pushed before it began, unless it is to `follow` the table.
        """
        name = "" if projection is None else as_projection_name(projection)
        request = FeedRequest(self._ref, as_cursor(cursor), name)
        return read_changes(self._session, request, bool(follow), timeout_s)

    async def contains(self, keys: Any, *, timeout_s: float | None = None) -> Mask:
        """Which keys have rows, in the shape of `keys`."""
        (result,) = await self._rows.read({self._ref: Lookup(keys, omit_rows=True)}, timeout_s)
        assert result.found is not None
        return result.found

    async def count(self, *, timeout_s: float | None = None) -> int:
        """The number of rows that exist."""
        return (await self._call("Count", tables_pb2.CountResponse, timeout_s)).rows

    async def digest(self, *, state: bool = False, timeout_s: float | None = None) -> str:
        """A fingerprint of all keys and rows, and of the optimizer's `state` if asked."""
        kind = tables_pb2.DigestResponse
        return (await self._call("Digest", kind, timeout_s, state=bool(state))).digest

    async def hot_keys(
        self, k: int = 10, *, pushed: bool = False, timeout_s: float | None = None
    ) -> HotKeys:
        """The `k` keys that were recently read most, or `pushed` most, and each shard's share."""
        return await fetch_hot_keys(self._session, self._ref, k, pushed, timeout_s)

    def writer(
        self,
        *,
        group: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        start_step: int = 0,
        window: int = DEFAULT_WINDOW,
    ) -> AsyncWriter:
        """A writer that keeps up to `window` batches on their way.

        In a `group`, each push is this rank's next step, counted from `start_step`. In
        deterministic mode a step is applied, in rank order, once every member has sent it.
        """
        window = as_integer(window, f"{self.definition}: window", 1, MAX_STEPS_AHEAD)
        if group is None and rank is None and world_size is None and not start_step:
            return AsyncWriter(self._rows, self._ref, window)
        if group is None or rank is None or world_size is None:
            raise InvalidArgument(f"{self.definition}: a member needs group, rank and world_size")
        member = Membership(
            self.definition, group, rank, world_size, "join", start_step, start_step
        )
        return AsyncWriter(self._rows, self._ref, window, member)

    async def groups(self, *, timeout_s: float | None = None) -> list[GroupStatus]:
        """The writer groups that are open on the table."""
        listed = await self._call("ListGroups", tables_pb2.ListGroupsResponse, timeout_s)
        return [decode_report(GroupStatus, group) for group in listed.groups]

    async def drop_group(self, name: str, *, timeout_s: float | None = None) -> None:
        """Forget a group whose members will not come back, with the batches that it has waiting."""
        name = as_name(name, "a group's name")
        await self._call(
            "DropGroup", tables_pb2.DropGroupResponse, timeout_s, repeatable=False, name=name
        )

    async def set_projection(
        self, name: str, matrix: Any, *, timeout_s: float | None = None
    ) -> int:
        """Keep `rows @ matrix` under `name`, current with every push. Returns the matrix's version.

        The (dim, n) matrix is rounded to the table's type. It replaces an earlier one at once.
        """
        request = tables_pb2.SetProjectionRequest(
            table=self._ref._asdict(), name=as_projection_name(name)
        )
        matrix = as_matrix(self.definition, matrix)
        layout = PayloadLayout()
        layout.place(matrix.nbytes, request.packed_matrix, matrix.dtype)
        reply = await self._session.call(
            "SetProjection",
            b"".join(layout.finish(request).pack([matrix])),
            tables_pb2.SetProjectionResponse,
            self._session.deadline(timeout_s),
        )
        return self._session.learn(reply.table).projection(name).version

    async def projections(self, *, timeout_s: float | None = None) -> list[Projection]:
        return list((await self.describe(timeout_s=timeout_s)).projections)

    async def drop_projection(self, name: str, *, timeout_s: float | None = None) -> None:
        name, kind = as_projection_name(name), tables_pb2.DropProjectionResponse
        reply = await self._call("DropProjection", kind, timeout_s, repeatable=False, name=name)
        self._session.learn(reply.table)

    async def describe(self, *, timeout_s: float | None = None) -> TableDefinition:
        reply = await self._call("DescribeTable", tables_pb2.DescribeTableResponse, timeout_s)
        return self._session.learn(reply.table)

    async def alter(
        self,
        *,
        deterministic: bool | None = None,
        optimizer: Optimizer | None = None,
        rounding: Rounding | None = None,
        lr: float | None = None,
        weight_decay: float | None = None,
        ttl_s: float | None = None,
        max_rows: int | None = None,
        min_count: int | None = None,
        timeout_s: float | None = None,
    ) -> TableDefinition:
        """Change the settings given, while the table serves. A table cannot gain a policy.

        An `optimizer` other than the present one starts with a state of zeros. `lr` and
        `weight_decay` keep the state.
        """
        given = {
            "deterministic": deterministic,
            "optimizer": optimizer,
            "rounding": rounding,
            "lr": lr,
            "weight_decay": weight_decay,
            "ttl_s": ttl_s,
            "max_rows": max_rows,
            "min_count": min_count,
        }
        changes: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
        altered(await self.describe(timeout_s=timeout_s), **changes)
        for setting, capability in (("optimizer", "alter_optimizer"), ("rounding", "rounding")):
            if setting in changes:
                await self._session.require(capability, self._session.deadline(timeout_s))
        if changes.keys() - {"deterministic"}:  # or timing would decide which batches it applies to
            await self._rows.settle(self._ref.id)
        kind, fields = tables_pb2.AlterTableResponse, encode_changes(changes)
        later = self._session.learn(
            (await self._call("AlterTable", kind, timeout_s, **fields)).table
        )
        if optimizer is not None:
            warn_of_lost_steps(later)
        return later

    async def rename(
        self, name: str, *, replace: bool = False, timeout_s: float | None = None
    ) -> None:
        """Take another name. With `replace`, the rows of a table of that name give way at once.

        If dim and dtype agree, that table's handles and projections stay.
        """
        fields = {"name": as_name(name, "a table's name"), "replace": bool(replace)}
        kind = tables_pb2.RenameTableResponse
        reply = await self._call("RenameTable", kind, timeout_s, repeatable=False, **fields)
        self._session.forget(self.name)
        self._first_seen = self._session.learn(reply.table)
        self._ref = TableRef(name, self._first_seen.id)

    async def drop(self, *, timeout_s: float | None = None) -> None:
        await self._call("DropTable", tables_pb2.DropTableResponse, timeout_s, repeatable=False)
        self._session.forget(self.name)

    def _push(self, build: Build, timeout_s: float | None) -> Awaitable[None]:
        return self._rows.push(lambda: [build(self._session.catalog.resolve(self._ref))], timeout_s)

    async def _call(
        self,
        method: str,
        response: type[M],
        timeout_s: float | None,
        *,
        repeatable: bool = True,
        **fields: Any,
    ) -> M:
        request = getattr(tables_pb2, f"{method}Request")(table=self._ref._asdict(), **fields)
        deadline = self._session.deadline(timeout_s)
        return await self._session.call(method, request, response, deadline, repeatable=repeatable)
