"""`embedserve serve`, with three interpreted NPUs for its device and nothing else changed."""

import functools
import logging
import os
import sys

from embedserve.cli import main
from embedserve.cluster import serve
from embedserve.cluster.devices import DeviceChoice

COMMAND = (sys.executable, "-m", "tests.kernels.ascend.served.serve", "serve")


def open_interpreted_npu():
    from tests.kernels.ascend.interpreted import interpreter

    interpreter.install()

    from embedserve.engine.device.npu import NpuDevice
    from embedserve_kernels.ascend import AscendBackend
    from embedserve_kernels.ascend.chips import Chip
    from tests.kernels.ascend.simulated_npu import SimulatedNpu

    # Cores are interpreted one after another, so a few are quicker than 56.
    kernels = AscendBackend(Chip("interpreted", cube_cores=2, vector_cores=4), device="cpu")
    device = NpuDevice(SimulatedNpu(kernels, table_bytes=64 * 2**20))
    # There is nothing to compile, and the interpreted tests make the start-up check.
    kernels.warm_up = lambda: None
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    logging.getLogger("embedserve").info("opened NPU %s", visible)
    return device


if __name__ == "__main__":
    choice = DeviceChoice("npu", "there are 3 interpreted NPUs", 3, open_interpreted_npu)
    serve.serve = functools.partial(serve.serve, device=choice)
    main()
