"""What the workers ask of the scratch table. A new workload is one more entry in `WORKLOADS`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count

from embedserve import InvalidArgument, Table, Writer
from embedserve.loadtest.pacing import Request
from embedserve.loadtest.scratch import PROJECTION, Scratch


class Worker:
    """One thread's share of the traffic. Each method is one request, for one batch of rows."""

    def __init__(self, scratch: Scratch, number: int) -> None:
        self.pusher: Table | Writer = scratch.table
        self._table, self._traffic = scratch.table, scratch.traffic
        self._pushes, self._reads = scratch.traffic.pushes(number), scratch.traffic.reads(number)

    def push(self) -> None:
        keys, alpha = next(self._pushes)
        self.pusher.add(keys, self._traffic.values, alpha)

    def gradients(self) -> None:
        keys, alpha = next(self._pushes)
        self.pusher.apply_gradients(keys, self._traffic.gradients[alpha])

    def bag_gradients(self) -> None:
        (keys, alpha), traffic = next(self._pushes), self._traffic
        self.pusher.apply_gradients(
            keys, traffic.gradients[alpha], traffic.offsets, weights=traffic.weights
        )

    def lookup(self) -> None:
        self._table.get(next(self._reads))

    def lookup_projected(self) -> None:
        self._table.get(next(self._reads), projection=PROJECTION)

    def pool(self) -> None:
        self._table.pool(next(self._reads), self._traffic.offsets)


@dataclass(frozen=True)
class Workload:
    """A way to write, a way to read, or both. Reports go by their names."""

    write: Callable[[Worker], None] | None = None
    read: Callable[[Worker], None] | None = None
    prepare: Callable[[Scratch], None] | None = None
    trained: bool = False
    in_bags: bool = False

    def requests(self, worker: Worker, read_share: float) -> Iterator[Request]:
        """Requests without end, the reads spread evenly among the writes."""
        for number in count():
            is_read = int((number + 1) * read_share) > int(number * read_share)
            call = (self.read if is_read else self.write) or self.read or self.write
            assert call, "a workload must read or write"
            yield Request(call.__name__, partial(call, worker))


WORKLOADS = {
    "push": Workload(write=Worker.push),
    "lookup": Workload(read=Worker.lookup),
    "mixed": Workload(Worker.push, Worker.lookup),
    "projection": Workload(Worker.push, Worker.lookup_projected, Scratch.project),
    "gradients": Workload(write=Worker.gradients, trained=True),
    "pooled": Workload(read=Worker.pool, in_bags=True),
    "training": Workload(Worker.bag_gradients, Worker.pool, trained=True, in_bags=True),
}


def workload_named(name: str) -> Workload:
    if name not in WORKLOADS:
        raise InvalidArgument(f"workload must be one of {', '.join(WORKLOADS)}; got {name!r}")
    return WORKLOADS[name]
