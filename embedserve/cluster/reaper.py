"""A program that waits for its input to close, then ends a private Ray and removes its folder.

Most of Ray dies with a killed server, but two agents would spend a minute trying to report that.
It imports only the standard library, so that it costs a few megabytes.
"""

import os
import shutil
import signal
import stat
import sys
from contextlib import suppress
from pathlib import Path


def reap(home: Path) -> None:
    """Ray's processes are those of this session that log to `home`, but for the server itself."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            pid, descriptors = int(process.name), (process / "fd").iterdir()
            if pid == os.getppid() or os.getsid(pid) != os.getsid(0):
                continue
            if any(_writes_in(home, descriptor) for descriptor in descriptors):
                os.kill(pid, signal.SIGKILL)
    shutil.rmtree(home, ignore_errors=True)


def _writes_in(home: Path, descriptor: Path) -> bool:
    with suppress(FileNotFoundError):  # it has just been closed
        is_for_writing = descriptor.lstat().st_mode & stat.S_IWUSR
        return bool(is_for_writing) and descriptor.readlink().is_relative_to(home)
    return False


if __name__ == "__main__":
    sys.stdin.read()
    reap(Path(sys.argv[1]).resolve())
