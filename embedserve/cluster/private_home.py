"""The temporary folder of a private Ray, and the removal of those that killed servers left."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from embedserve.cluster import reaper

_PREFIX = "embedserve-"
# Written once the folder is locked. A folder without it is someone else's, or is just being made.
_MARKER = "private-ray"


@contextmanager
def private_home() -> Iterator[Path]:
    """A folder that is removed when this process ends, even by a kill. Its Ray is ended too."""
    parent = _short_temp_dir()
    remove_abandoned_homes(parent)
    home = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    command = [sys.executable, "-I", "-S", reaper.__file__, str(home)]
    with (
        _locked(home),
        # In a group of its own, which a terminal's Ctrl-C does not reach.
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0
        ),
    ):
        (home / _MARKER).touch()
        yield home


def remove_abandoned_homes(parent: Path) -> None:
    """Remove the folders whose reaper was killed along with its server."""
    for home in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # it is in use, or another start has just removed it
            if home.lstat().st_uid == os.getuid() and (home / _MARKER).exists():
                with _locked(home):
                    shutil.rmtree(home)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _short_temp_dir() -> Path:
    """Ray's sockets lie under it, and a socket's path is limited to 107 bytes."""
    return Path(folder if len(folder := tempfile.gettempdir()) <= 16 else "/tmp")
