"""The global-memory accesses of one launch, and what they are not allowed to do."""

from collections import defaultdict

import numpy as np
import torch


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
        self._accesses = defaultdict(list)

    def note(self, kind, core, addresses):
        """Record a "read", "write" or "atomic". It must lie within a single argument."""
        if self.cores[-1:] != [core]:
            self.cores.append(core)
        if not addresses.size:
            return
        first, last = int(addresses.min()), int(addresses.max())
        for name, (start, end) in self._spans.items():
            if start <= first and last < end:
                self._accesses[name, kind].append((core, addresses))
                return
        raise OutOfBounds(f"{self.kernel}: core {core} made a {kind} outside its arguments")

    def count(self, argument, kind):
        """How many elements of `argument` were accessed that way."""
        return sum(addresses.size for _, addresses in self._accesses[argument, kind])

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
