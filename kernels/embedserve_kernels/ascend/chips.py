"""What the kernels need to know about a chip, and how to ask the one at hand."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Chip:
    """`name` is what the driver reports, and also the compiler's target."""

    name: str
    cube_cores: int
    vector_cores: int
    ub_bytes: int = 248 * 1024  # a vector core's unified buffer
    l1_bytes: int = 512 * 1024  # a cube core's operand buffer


ASCEND_950PR_9579 = Chip("Ascend950PR_9579", cube_cores=28, vector_cores=56)
ASCEND_950PR_9599 = Chip("Ascend950PR_9599", cube_cores=36, vector_cores=72)
CHIPS = (ASCEND_950PR_9579, ASCEND_950PR_9599)


def detect_chip() -> Chip:
    """The current NPU. Core counts come from the driver, since they differ between bins."""
    import torch_npu

    device = torch_npu.npu.get_device_properties(torch_npu.npu.current_device())
    if not device.name.startswith("Ascend950"):
        raise RuntimeError(f"these kernels are for the Ascend 950, and this NPU is {device.name}")
    return Chip(device.name, device.cube_core_num, device.vector_core_num)
