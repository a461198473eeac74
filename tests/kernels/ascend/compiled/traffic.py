"""Counts the bytes that a kernel's Linalg IR moves through global memory, at any size.

Each transfer is replaced by an addition to a counter, which leaves the arithmetic dead. Only the
indices are really read, so a table of half a GiB is never touched.
"""

import functools
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch

from .host import Program, launching_with, linalg_of

_INDICES = ("indices", "keys", "order")
_KINDS = ("load", "store")
_HIDDEN_ARGUMENTS = 2  # a lock and the workspace, which holds the counters here
_SLOTS = 64
_COUNT = f"""
func.func private @count(%space: memref<?xi8>, %slot: index, %rows: index, %columns: index) {{
  %start = arith.constant 0 : index
  %counters = memref.view %space[%start][] : memref<?xi8> to memref<{_SLOTS}xindex>
  %before = memref.load %counters[%slot] : memref<{_SLOTS}xindex>
  %elements = arith.muli %rows, %columns : index
  %after = arith.addi %before, %elements : index
  memref.store %after, %counters[%slot] : memref<{_SLOTS}xindex>
  return
}}"""
_VIEW = re.compile(r"(%\w+) = memref\.reinterpret_cast (%\w+) .*?sizes: \[(.*?)\]")
_SUBVIEW = re.compile(r"(%\w+) = memref\.subview (%\w+)\[.*?\] \[(.*?)\]")
_ATOMIC = re.compile(r"linalg\.generic .*outs\((%\w+) .*GenericAtomicRMW(?s:.*?linalg\.yield.*?})")
# A tile that a loop carries round is never found to be dead, so these pass it on unchanged.
_CARRIED = re.compile(
    r"(?:linalg\.matmul .*outs\(|tensor\.insert_slice %\w+ into )(%\w+).* (tensor<\w+>)$", re.M
)
_LOAD = re.compile(r"memref\.(?:copy|load) (%\w+)")
_STORE = re.compile(r"(?:in writable|atomic_store) (%\w+)")


@dataclass
class Traffic:
    bytes: Counter  # by argument, and "load" or "store"; an atomic add is a store
    busy_cores: int  # those that loaded anything


def traffic_of(call):
    """A Traffic for each launch that `call()` makes."""
    launches = []

    def launch(variant, cores, arguments):
        counts = np.zeros((cores, _SLOTS // 2, 2), np.int64)
        flat = [given.data_ptr() if torch.is_tensor(given) else given for given in arguments]
        _counting(variant).run(cores, flat, lambda core: counts[core].ctypes.data)
        moved = Counter()
        for number, kind in np.argwhere(counts.any(0)):
            size = int(counts[:, number, kind].sum()) * arguments[number].element_size()
            moved[variant.types[number][0], _KINDS[kind]] = size
        launches.append(Traffic(moved, int(counts[:, :, 0].any(1).sum())))

    with launching_with(launch):
        call()
    return launches


@functools.cache
def _counting(variant):
    names = [name for name, _ in variant.types]
    views = {f"%arg{n + _HIDDEN_ARGUMENTS}": (n, "") for n in range(len(names))}
    lines = []
    source = _CARRIED.sub(r"tensor.cast \1 : \2 to \2", linalg_of(variant))
    for line in _ATOMIC.sub(r"atomic_store \1", source).splitlines():
        if view := _VIEW.search(line) or _SUBVIEW.search(line):
            views[view[1]] = (views[view[2]][0], view[3]) if views.get(view[2]) else None
        load, store = _LOAD.search(line), _STORE.search(line)
        if transfer := load or store:
            number, sizes = views[transfer[1]]
            lines += _counted(len(lines), 2 * number + bool(store), sizes.split(", "))
            if store or names[number] not in _INDICES:
                continue
        if not re.search(r"linalg\.fill .*memref<", line):  # padding, which is slow and unread
            lines.append(line)
    return Program(variant, "\n".join(lines).replace("module {", "module {" + _COUNT, 1))


def _counted(line_number, slot, sizes):
    operands = []
    for place, value in enumerate([str(slot), *["1", *sizes][-2:]]):
        operands.append(value if value.startswith("%") else f"%n{line_number}_{place}")
        if value.isdigit():
            yield f"{operands[-1]} = arith.constant {value} : index"
    signature = "(memref<?xi8>, index, index, index) -> ()"
    yield f"func.call @count(%arg1, {', '.join(operands)}) : {signature}"
