"""Lock files. Each holds its owner's token, so that an owner can tell when it has been replaced."""

import errno
import secrets
import time
from collections.abc import Callable
from pathlib import Path

from embedserve.core.errors import Unavailable
from embedserve.engine.storage.disk import Disk

WAIT_S = 30.0
_POLL_S = 0.02
_TOKEN_BYTES = 16
_OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)


class Lock:
    """It is freed when its owner dies. Shared storage may also free it if its owner pauses."""

    def __init__(self, disk: Disk, path: Path) -> None:
        self.path = path
        self.token = secrets.token_hex(_TOKEN_BYTES)
        self._content = self.token.encode()
        self._file = disk.open(path)

    def try_take(self) -> bool:
        return self._file.try_lock()

    def wait(self, check_wanted: Callable[[], None] = lambda: None) -> None:
        """Take the lock, calling `check_wanted` before each try and once it is taken."""
        deadline = time.monotonic() + WAIT_S
        check_wanted()
        while not self.try_take():
            if time.monotonic() >= deadline:
                raise Unavailable(f"another process still holds {self.path} after {WAIT_S:g} s")
            time.sleep(_POLL_S)
            check_wanted()
        check_wanted()

    def sign(self) -> None:
        """Write this owner's token, so that the last owner's checks fail.

        The token is written in place, which works on a full disk too.
        """
        self._file.write(0, [self._content], len(self._content))
        self._file.sync()

    def check(self, *, cached: bool = False) -> None:
        """Raise if another owner has signed. If this passes, any later owner sees earlier writes.

        `cached` saves the round trip to a file server, and repeats what the last full check saw.
        """
        try:
            held = self._is_held(cached)
        except OSError as error:
            raise Unavailable(f"the lock {self.path} is lost: {error.strerror}") from None
        if not held:
            raise Unavailable(f"the lock {self.path} is lost: it has another owner")

    def close(self) -> None:
        self._file.close()

    def _is_held(self, cached: bool) -> bool:
        try:
            return self._file.is_in_place(self._content, cached=cached)
        except OSError as error:
            if error.errno not in _OUT_OF_DESCRIPTORS:
                raise
        # Taking the lock again needs no descriptor, and also makes NFS ask its server.
        return self.try_take() and self._file.is_in_place(self._content, cached=True)


def token_in(disk: Disk, path: Path) -> str:
    with disk.read(path) as stream:
        return stream.read(2 * _TOKEN_BYTES).decode(errors="replace")
