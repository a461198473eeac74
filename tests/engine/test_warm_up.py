"""What makes a shard fast from its first request, checked in a process that has run nothing."""

import subprocess
import sys

CHECK = """
import gc
from pathlib import Path
import numpy as np
from embedserve import SGD, Adagrad, Adam, Normal, RowwiseAdagrad
from embedserve.core.bags import Bags
from embedserve.engine.warm_up import warm_up
from embedserve_kernels.cpu.jit import _Kernel
from tests.engine.helpers import DEVICE, defined, read, store_with, update

def compiled():
    return {(kernel.py_func, tuple(kernel.signatures)) for kernel in kernels}

warm_up(DEVICE)
kernels = [each for each in gc.get_objects() if type(each) is _Kernel]
assert len(kernels) > 15 and all(kernel.targetoptions["nogil"] for kernel in kernels)
before, keys = compiled(), [1, 2, 1]
for dtype in ("float32", "float16", "bfloat16", "int32"):
    optimizers = [SGD(1), Adagrad(1), RowwiseAdagrad(1), Adam()]
    for optimizer in [None] if dtype == "int32" else optimizers:
        floats = {"initializer": Normal(), "optimizer": optimizer} if optimizer else {}
        (table,) = store_with(defined("t", 3, dtype, max_rows=9, **floats)).tables.values()
        on_rows = ["add", "set", "mul", "min", "max"]
        on_rows += ["mean", "gradients", "transform"] if floats else []
        for values in (np.ones((3, 3), int), np.ones((3, 3), table.definition.numpy_dtype)):
            for operation in on_rows:
                table.apply(update(table.definition, operation, keys, values))
            for operation in ("add_elements", "set_elements"):
                table.apply(update(table.definition, operation, keys, values[0], columns=keys))
        read(table, [1, 5], **{"bags": Bags(np.array([0, 2]))} if floats else {})
        table.apply(update(table.definition, "delete", keys))
assert compiled() == before, compiled() - before

if Path("/sys/kernel/mm/transparent_hugepage").exists():
    table.reserve(1_000_000)
    address, inside = table._rows.tensor.data_ptr(), False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        if "-" in line.split()[0]:
            start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
            inside = start <= address < end
        assert not (inside and line.startswith("VmFlags")) or "hg" in line.split()
"""


def test_no_request_compiles_holds_the_gil_or_goes_without_huge_pages(pytestconfig):
    subprocess.run([sys.executable, "-c", CHECK], cwd=pytestconfig.rootpath, check=True)
