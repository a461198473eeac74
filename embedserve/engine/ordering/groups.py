"""How far each member of each open writer group has got."""

from dataclasses import dataclass, field
from typing import NamedTuple

from embedserve.core.tickets import Membership

_WRITERS_PER_RANK = 8


class GroupKey(NamedTuple):
    table_id: int
    name: str

    @classmethod
    def of(cls, member: Membership) -> "GroupKey":
        return cls(member.table.id, member.group)

    @classmethod
    def all_of(cls, member: Membership) -> list["GroupKey"]:
        return [cls(table.id, member.group) for table in member.tables]


class Holder(NamedTuple):
    """The last few writers of a rank, the present one last, and the highest of their epochs."""

    epoch: int = 0
    writers: tuple[bytes, ...] = ()

    def precedence(self) -> tuple[int, bytes]:
        """Of two writers that shards have seen in different orders, the greater holds the rank."""
        return self.epoch, self.writers[-1]

    def succeeded_by(self, writer: bytes, epoch: int) -> "Holder":
        return Holder(max(epoch, self.epoch), (*self.writers, writer)[-_WRITERS_PER_RANK:])


@dataclass
class Group:
    """`next_steps` is by rank. A group is `torn` if a repartition found a step half applied."""

    first_step: int
    next_steps: list[int]
    left: set[int] = field(default_factory=set)
    torn: bool = False
    holders: dict[int, Holder] = field(default_factory=dict, compare=False)  # by rank

    def copy(self) -> "Group":
        return Group(
            self.first_step, list(self.next_steps), set(self.left), self.torn, dict(self.holders)
        )

    @property
    def world_size(self) -> int:
        return len(self.next_steps)

    @property
    def remaining(self) -> list[int]:
        return [rank for rank in range(self.world_size) if rank not in self.left]


class Groups(dict[GroupKey, Group]):
    """A group opens with its first member, and is forgotten when its last has left."""

    def record(self, member: Membership) -> None:
        key = GroupKey.of(member)
        if key not in self:
            self[key] = Group(member.start_step, [member.start_step] * member.world_size)
        group = self[key]
        if member.action == "step":
            group.next_steps[member.rank] = member.step + 1
        elif member.action == "leave":
            group.left.add(member.rank)
            if not group.remaining:
                del self[key]
