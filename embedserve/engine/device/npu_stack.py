"""Whether this machine has what the NPU needs, and what to fix if not.

Only files and package metadata are read. Importing torch can itself fail on a half-installed stack.
"""

import os
import re
import shutil
import sysconfig
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

# CANN 9.0.0 comes with an older kernel compiler than the one that the kernels are checked with.
OLDEST_CANN = "9.1.0"
OLDEST_TRITON_ASCEND = "3.2.2"
# From torch_npu's compatibility table: for a CANN series, each torch's first package.
TORCH_NPU_FOR_CANN = {
    (9, 1): ("2.7.1.post8", "2.9.0.post6", "2.10.0.post4", "2.11.0", "2.12.0"),
    (9, 2): (
        "2.7.1.post11",
        "2.9.0.post9",
        "2.10.0.post7",
        "2.11.0.post3",
        "2.12.0.post3",
        "2.13.0",
        "2.14.0",
    ),
}
_ALL_IN_ONE = "ascend_all_cann_install.info"
_TRITON_CORE = "triton/_C/libtriton.so"
_TRITON_COMPILER = "triton/backends/ascend/bishengir/bin/bishengir-compile"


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


def installed_files(package: str) -> dict[str, metadata.PackagePath]:
    try:
        return {str(file): file for file in metadata.files(package) or ()}
    except metadata.PackageNotFoundError:
        return {}


@dataclass(frozen=True)
class Machine:
    root: Path = Path("/")
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ)
    version_of: Callable[[str], str | None] = installed_version
    files_of: Callable[[str], Mapping[str, metadata.PackagePath]] = installed_files
    python_headers: Path = field(default_factory=lambda: Path(sysconfig.get_path("include")))

    def npu_count(self) -> int:
        """Those that this process may use. Ray refuses to start with more."""
        visible = self.environment.get("ASCEND_RT_VISIBLE_DEVICES")
        if visible is None:
            return self._present_count()
        return min(self._present_count(), len(re.findall(r"\d+", visible)))

    def findings(self) -> list[Finding]:
        found = [self._driver(), self._cann(), self._torch(), self._torch_npu(), self._triton()]
        # Without CANN's environment, its other parts would only repeat that finding.
        found += [self._operators(), self._kernel_compiler()] if self._cann_version() else []
        return [*found, self._host_compiler()]

    def missing(self) -> str:
        """Everything that is not in order, for an error message; empty if all is well."""
        return "; ".join(str(finding) for finding in self.findings() if finding.fix)

    def _present_count(self) -> int:
        return len(list(self.root.glob("dev/davinci[0-9]*")))

    def _driver(self) -> Finding:
        version = _version_in(self.root / "usr/local/Ascend/driver/version.info")
        if count := self.npu_count():
            return Finding("driver", f"{version or 'unknown version'}, {count} NPU(s)")
        if present := self._present_count():
            fix = "unset ASCEND_RT_VISIBLE_DEVICES, or name an NPU in it"
            return Finding("driver", f"{present} NPU(s), of which none is visible", fix)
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
        version = self._cann_version()
        if not version:
            return Finding("CANN", f"no toolkit in {home}", install)
        return Finding("CANN", version, install if _older(version, OLDEST_CANN) else None)

    def _cann_version(self) -> str | None:
        record = self._record("ascend_toolkit_install.info") or self._record(_ALL_IN_ONE)
        return _version_in(record) if record else None

    def _record(self, name: str) -> Path | None:
        home = self.environment.get("ASCEND_HOME_PATH")
        return min(Path(home).glob(f"*-linux/{name}"), default=None) if home else None

    def _operators(self) -> Finding:
        fix = "install CANN's ops package for the 950, which torch's own operators need"
        record = self._record("ascend_ops_install.info") or self._record(_ALL_IN_ONE)
        if not record:
            return Finding("CANN ops", "not installed", fix)
        if other := re.search(r"Ascend-cann-(?!950)\w+-ops", record.read_text()):
            return Finding("CANN ops", other[0], fix)
        return Finding("CANN ops", _version_in(record) or "unknown version")

    def _kernel_compiler(self) -> Finding:
        if "TRITON_NPU_COMPILER_PATH" in self.environment:
            return Finding("NPU compiler", self.environment["TRITON_NPU_COMPILER_PATH"])
        if not (bisheng := self._which("bisheng")):
            return Finding("NPU compiler", "no bisheng on the path", "source CANN's set_env.sh")
        if self._which("bishengir-compile") or _TRITON_COMPILER in self.files_of("triton-ascend"):
            return Finding("NPU compiler", bisheng)
        fix = "run `source $ASCEND_HOME_PATH/share/info/ascendnpu-ir/bin/set_env.sh`"
        return Finding("NPU compiler", "no bishengir-compile on the path", fix)

    def _host_compiler(self) -> Finding:
        why = "Triton-Ascend builds each kernel's launcher at run time"
        compiler = self.environment.get("CC") or self._which("clang++") or self._which("g++")
        if not compiler:
            return Finding("C++ compiler", "not installed", f"install g++: {why}")
        if not (self.python_headers / "Python.h").exists():
            fix = f"install Python's development package: {why}"
            return Finding("C++ compiler", f"no Python.h in {self.python_headers}", fix)
        return Finding("C++ compiler", compiler)

    def _which(self, program: str) -> str | None:
        return shutil.which(program, path=self.environment.get("PATH", ""))

    def _torch(self) -> Finding:
        version = self.version_of("torch") or "not installed"
        on_gpu = re.search(r"\+(cu|rocm|xpu)", version)
        fix = "install torch's CPU build: torch_npu refuses to load beside another accelerator"
        return Finding("torch", version, fix if on_gpu else None)

    def _torch_npu(self) -> Finding:
        version, torch = self.version_of("torch-npu"), _release(self.version_of("torch") or "")
        if not version:
            return Finding("torch_npu", "not installed", "run `pip install 'embedserve[npu]'`")
        cann = max(_release(self._cann_version() or ""), _release(OLDEST_CANN))[:2]
        if cann not in TORCH_NPU_FOR_CANN:  # newer than the table, so only torch can be compared
            fix = f"install torch-npu=={'.'.join(map(str, torch))}.*, the version of torch"
            return Finding("torch_npu", version, None if _release(version) == torch else fix)
        if _release(version) == torch and _cann_series(version) == cann:
            return Finding("torch_npu", version)
        listed = TORCH_NPU_FOR_CANN[cann]
        wanted = next((package for package in listed if _release(package) == torch), listed[0])
        pair = f"torch=={wanted.partition('.post')[0]} torch-npu=={wanted}"
        return Finding("torch_npu", version, f"install {pair}, for CANN {cann[0]}.{cann[1]}")

    def _triton(self) -> Finding:
        version = self.version_of("triton-ascend")
        if not version or _older(version, OLDEST_TRITON_ASCEND):
            fix = f"install triton-ascend {OLDEST_TRITON_ASCEND}, the one for CANN {OLDEST_CANN}"
            return Finding("triton-ascend", version or "not installed", fix)
        # Community Triton installs into the same folder, and leaves this package's metadata there.
        core = self.files_of("triton-ascend").get(_TRITON_CORE)
        if core and (path := Path(core.locate())).exists() and path.stat().st_size == core.size:
            return Finding("triton-ascend", version)
        fix = f"run `pip install --force-reinstall --no-deps triton-ascend=={version}`"
        return Finding("triton-ascend", f"{version}, but its files were replaced or removed", fix)


def _cann_series(torch_npu: str) -> tuple[int, int] | None:
    """The CANN series that this package was built for; None for one before the table."""
    reached = (
        series
        for series, firsts in TORCH_NPU_FOR_CANN.items()
        for first in firsts
        if _release(first) == _release(torch_npu) and _post(first) <= _post(torch_npu)
    )
    return max(reached, default=None)


def _post(version: str) -> int:
    return int(match[1]) if (match := re.search(r"\.post(\d+)", version)) else 0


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
