"""Snapshots of a job's tables between two steps, and the way back to one.

The ranks agree through the server alone, so that a job needs no `torch.distributed`.
"""

import itertools
import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypedDict

from embedserve import (
    AlreadyExists,
    Client,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    Table,
)
from embedserve.client.steps import Place
from embedserve.core.deadline import Deadline

WAIT_S = 600
_POLL_S = 0.02


class Checkpoint(TypedDict):
    """Plain values, which `torch.load` takes with `weights_only`."""

    snapshot: str
    step: int
    tables: list[str]


def as_checkpoint(given: Any) -> Checkpoint:
    kinds = {"snapshot": str, "step": int, "tables": list}
    if not (
        isinstance(given, Mapping)
        and all(isinstance(given.get(key), kind) for key, kind in kinds.items())
        and given["step"] >= 0
        and given["tables"]
    ):
        raise InvalidArgument(f"expected what job.checkpoint() returns; got {given!r:.80}")
    return Checkpoint(snapshot=given["snapshot"], step=given["step"], tables=list(given["tables"]))


def snapshot_names(client: Client) -> set[str]:
    with suppress(Error):  # the job may never take a checkpoint, or have the right to
        return {snapshot.name for snapshot in client.list_snapshots()}
    return set()


def save(
    client: Client,
    tables: Sequence[Table],
    place: Place | None,
    name: str,
    step: int,
    earlier: Collection[str],
    deadline: Deadline,
) -> Checkpoint:
    """The caller's steps are all applied. `earlier` are the snapshots from before this run.

    Every rank that calls this comes to the same name, and the first takes the snapshot. On
    deterministic tables no step can be applied meanwhile, since each needs the caller's share.
    """
    stem = f"{name}-step-{step}"
    names = itertools.chain([stem], (f"{stem}.{number}" for number in itertools.count(2)))
    chosen = next(each for each in names if each not in earlier)
    table_names = [table.name for table in tables]
    fast = [table for table in tables if not table.definition.deterministic]

    def is_saved() -> bool:
        steps = _next_steps(fast[0], place.group) if place and fast else {}
        if chosen in snapshot_names(client):  # asked second: a rank that has gone on has taken it
            return True
        if ahead := [rank for rank, next_step in steps.items() if next_step > step]:
            raise FailedPrecondition(
                f"rank {ahead[0]} is past step {step}: on fast tables, every rank must call "
                "job.checkpoint() after the same step"
            )
        if any(next_step < step for next_step in steps.values()):
            return False
        with suppress(AlreadyExists):
            client.snapshot(chosen, tables=table_names, timeout_s=deadline.timeout_s)
        return True

    wait_until(is_saved, deadline, f"for the other ranks to reach step {step}")
    return Checkpoint(snapshot=chosen, step=step, tables=table_names)


def prune(client: Client, name: str, keep: int) -> None:
    """Drop all but the `keep` newest checkpoints of that name."""
    pattern = re.compile(rf"{re.escape(name)}-step-\d+(\.\d+)?")
    own = [each for each in client.list_snapshots() if pattern.fullmatch(each.name)]
    for snapshot in sorted(own, key=lambda each: each.created_ms)[:-keep]:
        with suppress(NotFound):  # another rank was first
            client.drop_snapshot(snapshot.name)


def restore(
    client: Client, checkpoint: Checkpoint, place: Place | None, deadline: Deadline
) -> None:
    """Rank 0 restores, once the others have all signed in on a table of its making.

    They wait to see the restore. It cannot come before they have signed, so none mistakes an
    earlier one for it, and none has a step shut out by it.
    """
    snapshot, step = checkpoint["snapshot"], checkpoint["step"]
    if snapshot not in {each.name for each in client.list_snapshots()}:
        raise NotFound(
            f"the checkpoint's snapshot {snapshot!r} was dropped, or is on another server"
        )
    if place is None or place.world_size == 1:
        client.restore(snapshot, timeout_s=deadline.timeout_s)
        return
    meeting, mark = f"{place.group}.resuming", step % 2**31
    if place.rank:
        before = _restored_version(client, checkpoint)

        def is_restored() -> bool:
            with suppress(NotFound):
                client.table(meeting).set([place.rank], [[mark]])
            return _restored_version(client, checkpoint) > before

        wait_until(is_restored, deadline, "for all ranks to call job.resume()")
        return
    client.drop_table(meeting, missing_ok=True)  # a run that was killed may have left it
    present = client.create_table(meeting, 1, "int32")
    try:
        others = range(1, place.world_size)
        wait_until(
            lambda: present.contains(others).all(), deadline, "for all ranks to call job.resume()"
        )
        if (present.get(others) != mark).any():
            raise InvalidArgument(f"not every rank resumes from step {step}, as rank 0 does")
        client.restore(snapshot, timeout_s=deadline.timeout_s)
    finally:
        present.drop()


def wait_until(is_done: Callable[[], object], deadline: Deadline, what: str) -> None:
    while not is_done():
        if deadline.left_s <= 0:
            raise DeadlineExceeded(f"this rank has waited {deadline.timeout_s:g} s {what}")
        time.sleep(_POLL_S)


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
