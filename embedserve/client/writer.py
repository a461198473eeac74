"""Pipelined pushes, alone or as a member of a writer group."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

from embedserve.client.delivery import shut_out
from embedserve.client.forks import forked_after_connecting
from embedserve.client.pushing import AsyncPushing, Build
from embedserve.client.rows import Rows
from embedserve.client.sender import Sender
from embedserve.core.deadline import Deadline
from embedserve.core.definition import TableDefinition, TableRef
from embedserve.core.errors import DeadlineExceeded, Error, FailedPrecondition, Incomplete
from embedserve.core.limits import WINDOW_BYTES
from embedserve.core.tickets import Action, Membership
from embedserve.core.updates import Update
from embedserve.v1 import tables_pb2

_DIAGNOSIS_TIMEOUT_S = 2.0


class AsyncWriter(AsyncPushing):
    """Each push returns once it is on its way, and they are applied in the order made.

    A failure is raised by a later call. After `Incomplete`, the writer has taken the batch and can
    go on; after any other error, that call's batch was not taken.
    """

    def __init__(
        self,
        rows: Rows,
        ref: TableRef,
        window: int,
        member: Membership | None = None,
        more_refs: Sequence[TableRef] = (),
    ) -> None:
        self._session = rows.session
        self._refs = (ref, *more_refs)  # only a `StepWriter` has more
        self._window = window
        self._member = member  # as it joins; the sender knows how far it has got
        self._sender = Sender(rows.session, {each.id for each in self._refs})
        self._restored_versions: list[int] = []  # the tables', when this writer began
        self._closed = False

    @property
    def step(self) -> int | None:
        """In a group, the step that the next push will be."""
        return self._sender.delivery.next_step(self._member) if self._member else None

    async def flush(self, *, timeout_s: float | None = None) -> None:
        """Wait until every push so far is acknowledged."""
        await self._wait(self._session.deadline(timeout_s), for_all=True)

    async def close(self, *, timeout_s: float | None = None) -> None:
        """Flush, and leave the group. If this raises `Incomplete`, it can be called again."""
        if self._closed or forked_after_connecting():  # a child's copy is not the member
            return
        deadline = self._session.deadline(timeout_s)
        await self._wait(deadline, for_all=True)
        if self._member and not self._sender.delivery.has_left:
            await self._begin(deadline)
            self._send("leave", [])
            await self._wait(deadline, for_all=True)
        self._closed = True

    async def __aenter__(self) -> Self:
        await self._begin(self._session.deadline(None))
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if forked_after_connecting():
            return
        # After an error, a member stays in its group, and another writer's pushes still count.
        must_flush = isinstance(error, Exception | SystemExit) and not self._member
        try:
            if error is None:
                await self.close()
            elif must_flush and self._sender.is_underway:
                with suppress(Error):
                    await self.flush()
        except Error:  # of the close, which can be made again
            raise
        except BaseException as interrupt:
            self._give_up(interrupt)
            raise
        if error is not None:
            self._give_up(error)

    def _give_up(self, cause: BaseException) -> None:
        self._sender.abandon()
        self._closed = True
        if not isinstance(cause, Error):  # which has told of the pushes that may be lost
            self._sender.warn_of_losses(f"its block was left by {type(cause).__name__}")

    async def _push(self, build: Build, timeout_s: float | None) -> None:
        await self._push_step(lambda tables: [build(tables[0])], timeout_s)

    async def _push_step(
        self, build: Callable[[list[TableDefinition]], list[Update]], timeout_s: float | None
    ) -> None:
        deadline = self._session.deadline(timeout_s)
        if self._closed or self._sender.delivery.has_left:
            raise FailedPrecondition(f"this writer of table {self._refs[0].name!r} is closed")
        try:
            await self._begin(deadline)
            if not self._has_room():
                await self._wait(deadline, for_all=False)
        except Incomplete as failure:
            raise failure.cause from None
        self._send("step", build(self._tables()))
        await self._wait(deadline, for_all=False)

    async def _begin(self, deadline: Deadline) -> None:
        if self._restored_versions:
            return
        session = self._session
        if not session.is_ready:
            await session.get_ready(deadline)
        tables, groups = [], []
        for ref in self._refs:
            tables.append(session.learn((await self._ask("DescribeTable", ref, deadline)).table))
            if self._member and (group := await self._group(ref, self._member, deadline)):
                groups.append(group)
        with session.runtime.lock:
            if self._restored_versions:  # another thread was first
                return
            self._restored_versions = [table.restored_version for table in tables]
            epoch = 1 + max((group.epoch for group in groups), default=0)
            self._member = self._member and replace(self._member, epoch=epoch)
        if self._member:
            self._send("join", [])
            await self._wait(deadline, for_all=True)
            if groups:
                self._warn_of_repeats(self._member, groups[0])

    async def _ask(self, method: str, ref: TableRef, deadline: Deadline) -> Any:
        request = getattr(tables_pb2, f"{method}Request")(table=ref._asdict())
        response = getattr(tables_pb2, f"{method}Response")
        # Of the primary, since a follower's table may be from before a restore.
        return await self._session.call_primary(method, request, response, deadline)

    async def _group(
        self, ref: TableRef, member: Membership, deadline: Deadline
    ) -> tables_pb2.Group | None:
        listed = await self._ask("ListGroups", ref, deadline)
        return next((group for group in listed.groups if group.name == member.group), None)

    def _warn_of_repeats(self, member: Membership, group: tables_pb2.Group) -> None:
        """Once for all the tables of a job."""
        run, warned_of = (member.group, member.rank, member.start_step), self._session.warned_of
        next_step = dict(enumerate(group.next_steps)).get(member.rank, 0)
        if next_step > member.start_step and member.rank not in group.left and run not in warned_of:
            warned_of.add(run)
            warnings.warn(
                f"{member}: steps {member.start_step} to {next_step - 1} were applied by an "
                "earlier writer, so this one's are dropped. To take them anew, first restore a "
                "snapshot from before them, or use another group",
                RuntimeWarning,
                stacklevel=1,
            )

    def _tables(self) -> list[TableDefinition]:
        tables = list(map(self._session.catalog.resolve, self._refs))
        for table, restored_version in zip(tables, self._restored_versions, strict=True):
            if table.restored_version != restored_version:
                raise shut_out(table)
        return tables

    def _send(self, action: Action, updates: Sequence[Update]) -> None:
        if self._member:
            self._sender.send(updates, self._member.on(self._tables(), action=action))
        else:
            self._sender.send(updates)

    def _has_room(self) -> bool:
        with self._session.runtime.lock:
            return self._sender.delivery.fits(self._window - 1, WINDOW_BYTES)

    async def _wait(self, deadline: Deadline, *, for_all: bool) -> None:
        self._sender.resume()
        try:
            await self._sender.wait(deadline, None if for_all else self._has_room)
        except Incomplete as failure:
            if self._member and isinstance(failure.cause, DeadlineExceeded):
                cause = await self._who_is_missing(self._member, deadline) or failure.cause
                raise Incomplete(cause, failure.retry) from None
            raise

    async def _who_is_missing(self, member: Membership, deadline: Deadline) -> Error | None:
        with suppress(Error):
            group = await self._group(self._refs[0], member, Deadline(_DIAGNOSIS_TIMEOUT_S))
            if group and group.missing:
                ranks = ", ".join(f"rank {rank}" for rank in group.missing)
                step = group.next_steps[group.missing[0]]
                return DeadlineExceeded(
                    f"{member.table}: group {member.group!r} has waited "
                    f"{deadline.timeout_s:g} s for step {step} of {ranks}"
                )
        return None
