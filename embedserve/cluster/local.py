"""Runs `embedserve serve` as a child process, for the demo, the benchmarks and the tests."""

import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from embedserve.core.errors import Unavailable

SERVE = (sys.executable, "-m", "embedserve", "serve")
ANY_PORTS = ("--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0")
_START_TIMEOUT_S = 600.0  # the first start on a machine compiles the kernels
_STOP_TIMEOUT_S = 90.0
# Ray gives its own helper processes a fixed 15 s to start, which a busy machine can miss.
_RAY_WAS_TOO_SLOW, _TRIES = "timed out during startup", 3


class LocalServer:
    """A server on free loopback ports, unless `flags` name others. It is ready once made.

    It keeps no spare process, unless `flags` or `environment` ask for one.
    """

    def __init__(
        self,
        *flags: str | Path,
        command: Sequence[str] = SERVE,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        given = os.environ if environment is None else environment
        line = [*command, *ANY_PORTS, *map(str, flags)]
        for tries_left in reversed(range(_TRIES)):
            try:
                self._start(line, {"EMBEDSERVE_SPARE": "false", **given})
                break
            except Unavailable as error:
                if not (tries_left and _RAY_WAS_TOO_SLOW in str(error)):
                    raise
        self.metrics_address: str = re.findall(r'metrics on ([^\s"]+)', self.log)[0]

    @property
    def log(self) -> str:
        return Path(self._log.name).read_text()

    def stop(self) -> int:
        """Stop as SIGTERM does, and return the exit status."""
        self.process.terminate()
        try:
            self.process.communicate(timeout=_STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self.process.kill()
        return self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.returncode is None:
            self.stop()

    def _start(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._log = tempfile.NamedTemporaryFile("a", prefix="embedserve-", suffix=".log")  # noqa: SIM115
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            text=True,
        )
        try:
            self.address = self._await_ready()
        except BaseException:
            self.stop()
            raise

    def _await_ready(self) -> str:
        assert self.process.stdout
        watchdog = threading.Timer(_START_TIMEOUT_S, self.process.kill)
        watchdog.start()
        try:
            line: str = self.process.stdout.readline()
        finally:
            watchdog.cancel()
        if not line.startswith("ready on "):
            raise Unavailable(f"the server did not start: {(line + self.log).strip()}")
        return line.split()[-1]
