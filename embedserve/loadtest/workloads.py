"""What the workers ask of the tables. A new workload is one more entry in `WORKLOADS`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

from embedserve import Client, InvalidArgument, Table, Writer
from embedserve.core.dtypes import Array, Keys, Positions
from embedserve.loadtest.pacing import Request
from embedserve.loadtest.scratch import PROJECTION, Scratch
from embedserve.loadtest.settings import Settings
from embedserve.loadtest.traffic import Traffic


class LoadedTable(NamedTuple):
    """`name` is the table's on the server. A live table is only read."""

    name: str
    traffic: Traffic
    is_live: bool = False


class Worker:
    """One thread's share of the traffic. Each call is one request, and gives its number of keys.

    The calls that end in `_all` are for all tables, and the others for the first.
    """

    def __init__(
        self, tables: Sequence[LoadedTable], number: int, primary: Client, reader: Client
    ) -> None:
        self._primary, self._reader, self._tables = primary, reader, tables
        self._traffic = tables[0].traffic
        self._pushes = [table.traffic.pushes(number) for table in tables]
        self._reads = [table.traffic.reads(number) for table in tables]
        self.table, self._read_table = primary.table(tables[0].name), reader.table(tables[0].name)
        self.pusher: Table | Writer = self.table

    def push(self) -> int:
        keys, alpha = next(self._pushes[0])
        self.pusher.add(keys, self._traffic.values, alpha)
        return len(keys)

    def gradients(self) -> int:
        keys, alpha = next(self._pushes[0])
        self.pusher.apply_gradients(*self._traffic.signed_batch(keys, -alpha))
        return len(keys)

    def bag_gradients(self) -> int:
        keys, alpha = next(self._pushes[0])
        _, gradients, offsets, weights = self._traffic.signed_batch(keys, -alpha)
        self.pusher.apply_gradients(keys, gradients, offsets, weights=weights)
        return len(keys)

    def lookup(self) -> int:
        return len(self._read_table.get(next(self._reads[0])[0]))

    def lookup_projected(self) -> int:
        return len(self._read_table.get(next(self._reads[0])[0], projection=PROJECTION))

    def pool(self) -> int:
        keys, offsets = next(self._reads[0])
        self._read_table.pool(keys, offsets)
        return len(keys)

    def lookup_all(self) -> int:
        plain: dict[str, Keys] = {}
        bags: dict[str, tuple[Keys, Positions]] = {}
        key_count = 0
        for table, reads in zip(self._tables, self._reads, strict=True):
            keys, offsets = next(reads)
            key_count += len(keys)
            if len(keys) and table.traffic.in_bags:
                bags[table.name] = keys, offsets
            elif len(keys):
                plain[table.name] = keys
        if plain:
            self._reader.get_many(plain)
        if bags:
            self._reader.pool_many(bags)
        return key_count

    def push_all(self) -> int:
        by_operation: dict[str, dict[str, tuple[Array, ...]]] = {}
        key_count = 0
        for table, pushes in zip(self._tables, self._pushes, strict=True):
            if table.is_live:
                continue
            keys, alpha = next(pushes)
            key_count += len(keys)
            if len(keys):
                operation, sign = ("gradients", -alpha) if table.traffic.in_bags else ("add", alpha)
                batches = by_operation.setdefault(operation, {})
                batches[table.name] = table.traffic.signed_batch(keys, sign)
        for operation, batches in by_operation.items():
            self._primary.push_many(batches, operation)
        return key_count


@dataclass(frozen=True)
class Workload:
    """A way to write, a way to read, or both. Reports go by their names, without `_all`."""

    write: Callable[[Worker], int] | None = None
    read: Callable[[Worker], int] | None = None
    prepare: Callable[[Scratch], None] | None = None
    trained: bool = False
    in_bags: bool = False

    def requests(self, worker: Worker, read_share: float, start: int = 0) -> Iterator[Request]:
        """Requests without end, the reads spread evenly among the writes."""
        calls = self.write or self.read, self.read or self.write
        write, read = (
            Request(call.__name__.removesuffix("_all"), partial(call, worker))
            for call in filter(None, calls)
        )
        for number in count(start):
            yield read if int((number + 1) * read_share) > int(number * read_share) else write


WORKLOADS = {
    "push": Workload(write=Worker.push),
    "lookup": Workload(read=Worker.lookup),
    "mixed": Workload(Worker.push, Worker.lookup),
    "projection": Workload(Worker.push, Worker.lookup_projected, Scratch.project),
    "gradients": Workload(write=Worker.gradients, trained=True),
    "pooled": Workload(read=Worker.pool, in_bags=True),
    "training": Workload(Worker.bag_gradients, Worker.pool, trained=True, in_bags=True),
}
_SHAPED = Workload(Worker.push_all, Worker.lookup_all)


def workload_of(settings: Settings) -> Workload:
    if settings.shape:
        return _SHAPED
    name = settings.workload
    if name not in WORKLOADS:
        raise InvalidArgument(f"workload must be one of {', '.join(WORKLOADS)}; got {name!r}")
    if settings.dtype == "int32" and (WORKLOADS[name].trained or WORKLOADS[name].in_bags):
        raise InvalidArgument(f"the {name} workload needs a float dtype; got int32")
    return WORKLOADS[name]
