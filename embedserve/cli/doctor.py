"""`embedserve doctor`."""

import os
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import track
from typer import Exit

from embedserve.cli.options import AsJson
from embedserve.cli.output import print_json
from embedserve.engine.device.npu_stack import Finding, Machine

if TYPE_CHECKING:
    from embedserve.engine.device.npu import Runtime

_FAILURES_SHOWN = 5


def doctor(as_json: AsJson = False) -> None:
    """Check the NPU's driver and packages, then its kernels. Fails if an NPU cannot be used."""
    machine = Machine()
    findings = examine(machine, _open_npu)
    usable = not any(finding.fix for finding in findings)
    npus = machine.npu_count()
    if as_json:
        report = {"npus": npus, "npu_usable": usable, "findings": list(map(asdict, findings))}
        print_json(report)
    else:
        print(*map(_described, findings), _verdict(npus, usable), sep="\n")
    if npus and not usable:
        raise Exit(1)


def examine(machine: Machine, open_npu: "Callable[[], Runtime]") -> list[Finding]:
    """Each step is taken only if all before it are in order."""
    findings = machine.findings()
    if machine.missing():
        return findings
    try:
        npu = open_npu()
    except Exception as fault:  # the vendor's libraries raise all kinds
        fix = "check `npu-smi info`, and that CANN, torch_npu and the driver go together"
        return [*findings, Finding("device", f"cannot be opened: {fault}", fix)]
    return [*findings, Finding("device", str(npu.device)), _conformance(npu)]


def _open_npu() -> "Runtime":
    # Loaded by `import torch`, a broken torch_npu would hide its own error behind torch's.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    from embedserve.engine.device.npu import TorchNpu

    return TorchNpu()


def _conformance(npu: "Runtime") -> Finding:
    from embedserve_kernels.conformance import ConformanceError, cases

    suite, failures, console = cases(extended=True), [], Console(stderr=True)
    hidden = not console.is_terminal
    for case in track(suite, "Checking kernels", console=console, transient=True, disable=hidden):
        try:
            case.run(npu.kernels, npu.device)
        except ConformanceError as wrong:
            failures.append(str(wrong))
        except Exception as fault:  # a kernel did not compile or launch; the rest may
            failures.append(f"{case.name}: {fault!r}")
    summary = f"{len(suite) - len(failures)} of {len(suite)} conformance cases pass"
    fix = "serve with --device cpu, and report this output" if failures else None
    return Finding("kernels", "\n".join([summary, *failures[:_FAILURES_SHOWN]]), fix)


def _described(finding: Finding) -> str:
    lines = finding.found.splitlines() + ([f"fix: {finding.fix}"] if finding.fix else [])
    label = f"{'FIX' if finding.fix else 'ok':<4}{finding.part:<15}"
    return label + f"\n{' ' * len(label)}".join(lines)


def _verdict(npus: int, usable: bool) -> str:
    if not npus:
        return "\nThis machine has no NPU. The server runs on the CPU, and needs none of the above."
    return "\nThe NPU is ready." if usable else "\nThe NPU cannot be used until this is fixed."
