"""Who sent a push and in what order. rows.proto explains each field."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, TypeAlias

from embedserve.core.definition import TableDefinition
from embedserve.core.errors import InvalidArgument
from embedserve.core.limits import MAX_WORLD_SIZE
from embedserve.core.scalars import as_integer, as_name
from embedserve.core.updates import Update

WRITER_BYTES = 16

Action: TypeAlias = Literal["join", "step", "leave"]


@dataclass(frozen=True, slots=True)
class Membership:
    """With `more_tables`, the member joins, steps and leaves on all of its tables at one moment."""

    table: TableDefinition
    group: str
    rank: int
    world_size: int
    action: Action
    step: int
    start_step: int
    epoch: int = 0
    more_tables: tuple[TableDefinition, ...] | None = None

    def __post_init__(self) -> None:
        as_name(self.group, f"{self.table}: a group's name")
        as_integer(self.world_size, f"{self.table}: world_size", 1, MAX_WORLD_SIZE)
        as_integer(self.rank, f"{self.table}: rank", 0, self.world_size - 1)
        as_integer(self.start_step, f"{self.table}: start_step", 0, 2**62)
        as_integer(self.step, f"{self.table}: step", self.start_step, 2**63 - 1)
        if self.more_tables:
            self._check_tables()

    def __str__(self) -> str:
        return f"{self.table}: rank {self.rank} of group {self.group!r}"

    @property
    def tables(self) -> tuple[TableDefinition, ...]:
        return self.table, *(self.more_tables or ())

    def on(self, tables: Sequence[TableDefinition], **changes: Any) -> "Membership":
        return replace(self, table=tables[0], more_tables=tuple(tables[1:]) or None, **changes)

    def per_table(self) -> list["Membership"]:
        """As a shard records it."""
        return [self.on([table]) for table in self.tables] if self.more_tables else [self]

    def _check_tables(self) -> None:
        for earlier, table in pairwise(self.tables):
            if table.id <= earlier.id:
                raise InvalidArgument(
                    f"{self}: a member's tables must be in the order of their ids"
                )
            if table.deterministic != earlier.deterministic:
                raise InvalidArgument(f"{self}: {earlier} and {table} are not in the same mode")


@dataclass(slots=True)
class Ticket:
    writer: bytes
    sequence: int
    part: int = 0
    last_part: bool = True
    pipelined: bool = False
    follows_unacknowledged: bool = False
    retry: bool = False
    first_sent_ms: int = 0
    membership: Membership | None = None
    client: int = 0
    epoch: int = 0


@dataclass(slots=True)
class Push:
    """One message's updates. A shard applies all of its share of them or none."""

    updates: list[Update]
    ticket: Ticket | None = None

    @property
    def size_bytes(self) -> int:
        return sum(update.size_bytes for update in self.updates)

    def check(self) -> None:
        """Refuse a ticket that contradicts itself or the updates."""
        ticket = self.ticket
        if ticket is None:
            return
        if len(ticket.writer) != WRITER_BYTES or not ticket.sequence or not ticket.first_sent_ms:
            raise InvalidArgument(
                f"a ticket needs a writer of {WRITER_BYTES} bytes, a sequence and first_sent_ms"
            )
        member = ticket.membership
        if not ticket.pipelined and (member or ticket.follows_unacknowledged):
            raise InvalidArgument("a ticket must be pipelined to follow others or join a group")
        if member is None:
            return
        allowed = {table.id for table in member.tables} if member.action == "step" else ()
        if any(update.table.id not in allowed for update in self.updates):
            raise InvalidArgument(f"{member}: only a step has updates, and only for this table")
