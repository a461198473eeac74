"""Snapshots of a job's tables between two steps, and the way back to one.

The ranks agree through the server alone, so that a job needs no `torch.distributed`.
"""

import itertools
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NotRequired, TypedDict, TypeVar

from embedserve import (
    AlreadyExists,
    Client,
    DeadlineExceeded,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    Snapshot,
    Table,
)
from embedserve.client.steps import Place
from embedserve.core.deadline import Deadline
from embedserve.core.scalars import as_integer, as_name

T = TypeVar("T")

WAIT_S = 600
_POLL_S = 0.02
_FOR_ALL_RANKS = "for all ranks to call job.resume()"


class Checkpoint(TypedDict):
    """Plain values, which `torch.load` takes with `weights_only`."""

    snapshot: str
    step: int
    tables: list[str]
    created_ms: NotRequired[int]  # tells its snapshot from a later one of the same name


def as_checkpoint(given: Any) -> Checkpoint:
    kinds = {"snapshot": str, "step": int, "tables": list}
    if not (
        isinstance(given, Mapping)
        and all(isinstance(given.get(key), kind) for key, kind in kinds.items())
        and given["step"] >= 0
        and given["tables"]
    ):
        raise InvalidArgument(f"expected what job.checkpoint() returns; got {given!r:.80}")
    saved = Checkpoint(snapshot=given["snapshot"], step=given["step"], tables=list(given["tables"]))
    if "created_ms" in given:
        saved["created_ms"] = given["created_ms"]
    return saved


class Checkpoints:
    """Those of one rank of a job, or of a job without a `place`, on one server."""

    def __init__(self, client: Client, place: Place | None) -> None:
        self._client, self._place = client, place
        self._restored: dict[str, Table] = {}
        # The snapshots from before this run, which all of its ranks see alike, and this rank's own.
        self._earlier = set(self._snapshots()) if place else set()

    def save(
        self, name: str, tables: Sequence[Table], step: int, keep: int | None, timeout_s: float
    ) -> Checkpoint:
        """The caller's steps are all applied.

        Every rank that calls this comes to the same name, and the first takes the snapshot. On
        deterministic tables no step can be applied meanwhile, since each needs the caller's share.
        """
        as_name(name, "a checkpoint's name")
        stem = f"{name}-step-{step}"
        keep = None if keep is None else as_integer(keep, "keep", 1, 2**31)
        earlier = self._earlier if self._place else set(self._snapshots())
        numbered = itertools.chain([stem], (f"{stem}.{number}" for number in itertools.count(2)))
        names = (each for each in numbered if each not in earlier)
        table_names, deadline = [table.name for table in tables], Deadline(timeout_s)
        snapshot = self._take(next(names), tables, step, deadline)
        while not {*table_names} <= {*snapshot.tables}:  # another job has taken that name
            snapshot = self._take(next(names), tables, step, deadline)
        if keep:
            self._prune(name, table_names, keep)
        self._earlier.add(snapshot.name)
        return Checkpoint(
            snapshot=snapshot.name, step=step, tables=table_names, created_ms=snapshot.created_ms
        )

    def restore(self, checkpoint: Checkpoint, timeout_s: float) -> Mapping[str, Table]:
        """All ranks call it. Returns the checkpoint's tables, by name."""
        client, place, snapshot = self._client, self._place, checkpoint["snapshot"]
        present = {each.name: each.created_ms for each in client.list_snapshots()}.get(snapshot)
        if present is None or present != checkpoint.get("created_ms", present):
            raise NotFound(
                f"the checkpoint's snapshot {snapshot!r} was dropped, or is on another server"
            )
        if place is None:
            client.restore(snapshot, timeout_s=timeout_s)
        else:
            (_await_restore if place.rank else _lead_restore)(client, checkpoint, place, timeout_s)
        self._earlier = set(self._snapshots())
        self._restored = {name: client.table(name) for name in checkpoint["tables"]}
        return self._restored

    def current(self, table: Table) -> Table:
        """The table, or the one that the last `restore` has put in its place."""
        restored = self._restored.get(table.name)
        if restored and table.definition.version < restored.definition.restored_version:
            return restored
        return table

    def _take(self, name: str, tables: Sequence[Table], step: int, deadline: Deadline) -> Snapshot:
        """The snapshot of that name, whether this rank takes it or another."""
        place, fast = self._place, [table for table in tables if not table.definition.deterministic]

        def taken() -> Snapshot | None:
            steps = _next_steps(fast[0], place.group) if place and fast else {}
            if snapshot := self._snapshots().get(name):  # asked second: a rank that went on took it
                return snapshot
            if ahead := [rank for rank, next_step in steps.items() if next_step > step]:
                raise FailedPrecondition(
                    f"rank {ahead[0]} is past step {step}: on fast tables, every rank must call "
                    "job.checkpoint() after the same step"
                )
            if any(next_step < step for next_step in steps.values()):
                return None
            try:
                names = [table.name for table in tables]
                return self._client.snapshot(name, tables=names, timeout_s=deadline.timeout_s)
            except AlreadyExists:
                return self._snapshots().get(name)

        return wait_until(taken, deadline, f"for the other ranks to reach step {step}")

    def _prune(self, name: str, tables: Sequence[str], keep: int) -> None:
        pattern = re.compile(rf"{re.escape(name)}-step-\d+(\.\d+)?")
        named = [each for each in self._client.list_snapshots() if pattern.fullmatch(each.name)]
        own = [each for each in named if {*tables}.intersection(each.tables)]  # not another job's
        for snapshot in sorted(own, key=lambda each: each.created_ms)[:-keep]:
            with suppress(NotFound):  # another rank was first
                self._client.drop_snapshot(snapshot.name)

    def _snapshots(self) -> dict[str, Snapshot]:
        with suppress(FailedPrecondition, PermissionDenied):  # the job may never need a snapshot
            return {snapshot.name: snapshot for snapshot in self._client.list_snapshots()}
        return {}


def _lead_restore(client: Client, checkpoint: Checkpoint, place: Place, timeout_s: float) -> None:
    """Rank 0 restores, once the others have all signed in on a table of its making.

    So none of them mistakes an earlier restore for this one, and none has a step shut out by it.
    """
    name, others = f"{place.group}.resuming", range(1, place.world_size)
    client.drop_table(name, missing_ok=True)  # a run that was killed may have left it
    meeting = client.create_table(name, 1, "int32")
    try:
        wait_until(lambda: meeting.contains(others).all(), Deadline(timeout_s), _FOR_ALL_RANKS)
        if (meeting.get(others) != checkpoint["step"] % 2**31).any():
            raise InvalidArgument(
                f"not every rank resumes from step {checkpoint['step']}, as rank 0 does"
            )
        client.restore(checkpoint["snapshot"], timeout_s=timeout_s)
        for table in checkpoint["tables"]:  # the group begins anew, and may have other ranks
            with suppress(NotFound):
                client.table(table).drop_group(place.group)
    finally:
        meeting.drop()


def _await_restore(client: Client, checkpoint: Checkpoint, place: Place, timeout_s: float) -> None:
    """Sign in, and wait until the tables are restored and rank 0 has dropped its table."""
    name, before = f"{place.group}.resuming", _restored_version(client, checkpoint)
    signed_id = 0

    def has_ended() -> bool:
        nonlocal signed_id
        meeting = None
        with suppress(NotFound):  # asked first, so that it is not the table of a later resume
            meeting = client.table(name)
        if _restored_version(client, checkpoint) > before:
            return meeting is None or meeting.definition.id != signed_id
        if meeting and meeting.definition.id != signed_id:
            with suppress(NotFound):
                meeting.set([place.rank], [[checkpoint["step"] % 2**31]])
                signed_id = meeting.definition.id
        return False

    wait_until(has_ended, Deadline(timeout_s), _FOR_ALL_RANKS)


def wait_until(look: Callable[[], T | None], deadline: Deadline, what: str) -> T:
    """The first true result of `look`."""
    while not (found := look()):
        if deadline.left_s <= 0:
            raise DeadlineExceeded(f"this rank has waited {deadline.timeout_s:g} s {what}")
        time.sleep(_POLL_S)
    return found


def _next_steps(table: Table, group: str) -> dict[int, int]:
    """By rank, of those that have not left."""
    return {
        rank: step
        for status in table.groups()
        if status.name == group
        for rank, step in enumerate(status.next_steps)
        if rank not in status.left
    }


def _restored_version(client: Client, checkpoint: Checkpoint) -> int:
    with suppress(NotFound):
        return client.table(checkpoint["tables"][0]).definition.restored_version
    return 0
