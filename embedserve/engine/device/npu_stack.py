"""Whether this machine has what the NPU needs, and what to fix if not.

Only files and package metadata are read. Importing torch can itself fail on a half-installed stack.
"""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

OLDEST_CANN = "9.0.0"
OLDEST_TRITON_ASCEND = "3.2.1"


@dataclass(frozen=True)
class Finding:
    """What was `found` of a part. It is in order unless there is a `fix`."""

    part: str
    found: str
    fix: str | None = None

    def __str__(self) -> str:
        return f"{self.part}: {self.found}" + (f" ({self.fix})" if self.fix else "")


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


@dataclass(frozen=True)
class Machine:
    root: Path = Path("/")
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ)
    version_of: Callable[[str], str | None] = installed_version

    def npu_count(self) -> int:
        return len(list(self.root.glob("dev/davinci[0-9]*")))

    def findings(self) -> list[Finding]:
        return [self._driver(), self._cann(), self._torch(), self._torch_npu(), self._triton()]

    def missing(self) -> str:
        """Everything that is not in order, for an error message; empty if all is well."""
        return "; ".join(str(finding) for finding in self.findings() if finding.fix)

    def _driver(self) -> Finding:
        version = _version_in(self.root / "usr/local/Ascend/driver/version.info")
        if count := self.npu_count():
            return Finding("driver", f"{version or 'unknown version'}, {count} NPU(s)")
        if version:
            fix = "check `npu-smi info`; a container needs the /dev/davinci* devices passed in"
            return Finding("driver", f"{version}, but there is no /dev/davinci0", fix)
        return Finding(
            "driver", "not installed", "install the Ascend driver on a host with a 950PR"
        )

    def _cann(self) -> Finding:
        install = f"install CANN {OLDEST_CANN} or later, and source its set_env.sh"
        home = self.environment.get("ASCEND_HOME_PATH")
        if not home:
            script = min(self.root.glob("usr/local/Ascend/*/set_env.sh"), default=None)
            fix = f"run `source {script}`" if script else install
            return Finding("CANN", "ASCEND_HOME_PATH is not set", fix)
        record = min(Path(home).glob("*-linux/ascend_toolkit_install.info"), default=None)
        version = record and _version_in(record)
        if not version:
            return Finding("CANN", f"no toolkit in {home}", install)
        return Finding("CANN", version, install if _older(version, OLDEST_CANN) else None)

    def _torch(self) -> Finding:
        version = self.version_of("torch") or "not installed"
        on_gpu = re.search(r"\+(cu|rocm|xpu)", version)
        fix = "install torch's CPU build: torch_npu refuses to load beside another accelerator"
        return Finding("torch", version, fix if on_gpu else None)

    def _torch_npu(self) -> Finding:
        version, torch = self.version_of("torch-npu"), _release(self.version_of("torch") or "")
        if not version:
            return Finding("torch_npu", "not installed", "run `pip install 'embedserve[npu]'`")
        fix = f"install torch-npu=={'.'.join(map(str, torch))}.*, the version of torch"
        return Finding("torch_npu", version, None if _release(version) == torch else fix)

    def _triton(self) -> Finding:
        version = self.version_of("triton-ascend")
        fix = f"install triton-ascend {OLDEST_TRITON_ASCEND} or later, which can detect a 950"
        usable = version and not _older(version, OLDEST_TRITON_ASCEND)
        return Finding("triton-ascend", version or "not installed", None if usable else fix)


def _version_in(path: Path) -> str | None:
    try:
        line = re.search(r"^version=(\S+)", path.read_text(), re.IGNORECASE | re.MULTILINE)
    except OSError:
        return None
    return line[1] if line else None


def _release(version: str) -> tuple[int, ...]:
    """(2, 9, 0) of "2.9.0.post2" or "2.9.0+cpu", and (8, 3, 0) of "8.3.RC1"."""
    match = re.match(r"(\d+)\.(\d+)(?:\.(\d+))?", version)
    return tuple(int(number or 0) for number in match.groups()) if match else ()


def _older(version: str, than: str) -> bool:
    return _release(version) < _release(than)
