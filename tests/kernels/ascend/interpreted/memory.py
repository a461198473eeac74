"""The global-memory accesses of one launch, and what they are not allowed to do."""

from collections import Counter, defaultdict

import numpy as np
import torch

from ..simulated_npu import within_reach_of


class OutOfBounds(Exception):
    pass


class Race(Exception):
    pass


class Traffic:
    def __init__(self, kernel, arguments):
        self.kernel = kernel
        self.cores = []  # in the order they ran
        self._spans = {
            name: (value.data_ptr(), value.data_ptr() + value.nbytes)
            for name, value in arguments.items()
            if torch.is_tensor(value)
        }
        self._reachable = list(self._spans.items()) + [
            (name, (table.data_ptr(), table.data_ptr() + table.nbytes))
            for name in self._spans
            for table in within_reach_of(arguments[name])
        ]
        self._accesses = defaultdict(list)  # since the last barrier
        self._elements, self._transfers = Counter(), Counter()
        self._item_bytes = {name: arguments[name].element_size() for name in self._spans}

    def note(self, kind, core, addresses):
        """Record a "read", "write" or "atomic". It must lie within a single argument."""
        if self.cores[-1:] != [core]:
            self.cores.append(core)
        if not addresses.size:
            return
        first, last = int(addresses.min()), int(addresses.max())
        for name, (start, end) in self._reachable:
            if start <= first and last < end:
                self._accesses[name, kind].append((core, addresses))
                self._elements[name, kind] += addresses.size
                self._transfers[name, kind] += 1
                return
        raise OutOfBounds(f"{self.kernel}: core {core} made a {kind} outside its arguments")

    def count(self, argument, kind):
        """How many elements of `argument` were accessed that way."""
        return self._elements[argument, kind]

    def transfers(self, argument, kind):
        return self._transfers[argument, kind]

    def bytes_moved(self):
        return sum(n * self._item_bytes[name] for (name, _), n in self._elements.items())

    def bytes_loaded_from(self, tensor):
        names = [name for name, (start, _) in self._spans.items() if start == tensor.data_ptr()]
        return sum(self.count(name, "read") * self._item_bytes[name] for name in names)

    def pass_barrier(self):
        self.check_for_races()
        self._accesses.clear()

    def check_for_races(self):
        """A plainly written address has no other writer, and no reader on another core.

        A second write from the same core is refused too: under SIMT it may be another thread's.
        """
        for name in self._spans:
            if not self._accesses[name, "write"]:
                continue
            written, writers = self._flatten(name, "write")
            changed = np.concatenate([written, np.unique(self._flatten(name, "atomic")[0])])
            if np.unique(changed).size < changed.size:
                raise Race(f"{self.kernel}: an element of {name} is written twice with no atomic")
            read, readers = self._flatten(name, "read")
            order = np.argsort(written)
            nearest = order[np.searchsorted(written, read, sorter=order).clip(max=len(order) - 1)]
            if ((written[nearest] == read) & (writers[nearest] != readers)).any():
                raise Race(
                    f"{self.kernel}: one core reads an element of {name} that another writes"
                )

    def _flatten(self, argument, kind):
        accesses = self._accesses[argument, kind]
        addresses = np.concatenate([np.empty(0, np.uint64), *(a for _, a in accesses)])
        return addresses, np.repeat([core for core, _ in accesses], [a.size for _, a in accesses])
