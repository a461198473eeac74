"""Private namespaces, strace and signals. What the system forbids is a skip, or in CI a failure."""

import functools
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from loadtests.durability.victim import running_processes, wait_until

LOOPBACK_UP = ("sh", "-c", 'ip link set lo up && exec "$@"', "sh")
_INSIDE = "TEST_IS_ISOLATED"
# The shell stays as process 1, to collect orphans. All processes inside end with it.
_UNSHARE = (
    *("unshare", *(["--map-root-user"] if os.geteuid() else [])),
    *("--net", "--pid", "--mount-proc", "--kill-child"),
    *LOOPBACK_UP,
    *("sh", "-c", '"$@"; exit $?', "sh"),
)


def require(holds, what):
    if not holds:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"NOT TESTED: it needs {what}")


def isolated(test):
    """Run the test in a pytest of its own, with its own mounts and no network but loopback."""

    # The inner pytest keeps the time limit, so that its report shows where a test hangs.
    @pytest.mark.timeout(None if os.environ.get(_INSIDE) else 0)
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        if os.environ.get(_INSIDE):
            return test(*arguments, **fixtures)
        require(_succeeds(*_UNSHARE, "true"), "unshare, ip and the right to make namespaces")
        name = f"{test.__code__.co_filename}::{test.__name__}"
        inner = subprocess.run(
            [*_UNSHARE, sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", name],
            env=os.environ | {_INSIDE: "1"},
            capture_output=True,
            text=True,
        )
        if inner.returncode:
            pytest.fail(inner.stdout + inner.stderr, pytrace=False)
        require("1 passed" in inner.stdout, f"more than the namespace has: {inner.stdout}")
        return None

    return run


def require_strace():
    require(_succeeds("strace", "-o", os.devnull, "true"), "strace and the right to use it")


@contextmanager
def at_sync(pid, fault):
    """Meanwhile, the process's log syncs meet `fault`: "signal=KILL" or "error=EIO"."""
    require_strace()
    command = ["strace", "-fp", str(pid), "-o", os.devnull, "-e", f"inject=fdatasync:{fault}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tracer:
        try:
            require("attached" in tracer.stderr.readline(), "the right to attach strace")
            yield
        finally:
            tracer.terminate()
            tracer.communicate()


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        # Its other threads run on until one of them has taken the signal.
        wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED, "it has stopped")
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def session_of(leader):
    """The ids of the running processes in the session that `leader` began."""
    return [pid for pid, session in running_processes().items() if session == leader.pid]


def assert_nothing_is_left_of(leader):
    wait_until(lambda: not session_of(leader), "no process of the server is left", timeout_s=60)


def _succeeds(*command):
    return shutil.which(command[0]) and not subprocess.run(command, capture_output=True).returncode
