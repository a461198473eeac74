"""Chooses the device for `--device`, and opens it in a shard's process."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from embedserve.core.errors import FailedPrecondition
from embedserve.engine.device.npu_stack import Machine

if TYPE_CHECKING:  # these load torch, which only the shards need
    from embedserve.engine.device.interface import Device


class DeviceChoice(NamedTuple):
    """`npu_count` is 0 on the CPU. `open` runs in each shard's process."""

    name: str
    why: str
    npu_count: int
    open: "Callable[[], Device]"


def choose_here(wanted: str, machine: Machine | None = None) -> DeviceChoice:
    """The device for a private Ray. An unusable NPU is an error, even on auto."""
    machine = machine or Machine()
    if wanted != "npu" and (wanted == "cpu" or not machine.npu_count()):
        return _cpu(wanted, "this machine has no NPU")
    if missing := machine.missing():
        raise FailedPrecondition(f"the NPU cannot be used: {missing}; or pass --device cpu")
    # A private Ray's home is thrown away, and with it would go Triton's kernels and CANN's logs.
    os.environ.setdefault("TRITON_HOME", str(Path.home()))
    os.environ.setdefault("ASCEND_PROCESS_LOG_PATH", str(Path.home() / "ascend/log"))
    count = machine.npu_count()
    return DeviceChoice("npu", f"this machine has {count} NPU(s)", count, open_npu)


def choose_in_cluster(wanted: str, npu_count: int) -> DeviceChoice:
    if wanted != "npu" and (wanted == "cpu" or not npu_count):
        return _cpu(wanted, "no node of the Ray cluster has an NPU")
    if not npu_count:
        raise FailedPrecondition("--device npu: no node of the Ray cluster has the resource NPU")
    return DeviceChoice("npu", f"the Ray cluster has {npu_count} NPU(s)", npu_count, open_npu)


def open_cpu() -> "Device":
    from embedserve.engine.device.cpu import CpuDevice

    return CpuDevice()


def open_npu() -> "Device":
    if missing := Machine().missing():
        raise FailedPrecondition(f"the NPU cannot be used: {missing}")
    from embedserve.engine.device.npu import NpuDevice, TorchNpu

    device = NpuDevice(TorchNpu())
    device.check()
    return device


def _cpu(wanted: str, why_not_npu: str) -> DeviceChoice:
    return DeviceChoice("cpu", "as asked" if wanted == "cpu" else why_not_npu, 0, open_cpu)
