"""Compiled kernels on disk.

Numba's own cache misses an edit to a helper in another file, fails where nothing is writable, and
keeps an index that two processes can corrupt. Here each compilation is one file, renamed into
place, whose name is a hash of everything that went into it.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import pickle
import pwd
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult

FOLDER_VARIABLE = "EMBEDSERVE_KERNELS_CACHE"
_LOCK_TRIES, _LOCK_PAUSE_S = 3_000, 0.02
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class KernelCache(NullCache):  # type: ignore[misc]
    """The compilations of one function. Any trouble with the disk only costs a compilation."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        # Hashed at import: by the first call, the files may no longer be what is running.
        folders = (Path(__file__).parent, Path(function.__code__.co_filename).parent)
        self._sources = [_hash_sources(folder) for folder in folders]

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        path = self._path(signature, context.codegen())
        try:
            stored = path.read_bytes() if path else b""
        except OSError:
            return None
        checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum != hashlib.sha256(payload).digest():
            return None
        return CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        path = self._path(signature, compiled.codegen)
        if path is None or compiled.library.has_dynamic_globals:
            return
        payload = serialize.dumps(compiled._reduce())
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=path.parent) as drafts:
            draft = Path(drafts, path.name)
            draft.write_bytes(hashlib.sha256(payload).digest() + payload)
            draft.replace(path)

    @contextlib.contextmanager
    def turn(self, signature: Any, codegen: Any) -> Iterator[None]:
        """Lets one process compile, while those that need the same code wait and then load it.

        Code that is on disk, or is for another signature, waits for no compiler.
        """
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                if (path := self._path(signature, codegen)) and not path.exists():
                    lock = path.with_name(f"{path.name}.lock")
                    _lock_patiently(stack.enter_context(lock.open("w")).fileno())
                    # Removing it is a race, whose loser only compiles as well.
                    stack.callback(lock.unlink, missing_ok=True)
            yield

    def _path(self, signature: Any, codegen: Any) -> Path | None:
        folder = cache_folder()
        if folder is None:
            return None
        name = f"{self._function.__module__}.{self._function.__name__}"
        tools = (sys.version, np.__version__, numba.__version__, llvmlite.__version__)
        target = (codegen.magic_tuple(), numba.config.BOUNDSCHECK, int(numba.config.OPT))
        inputs = (self._sources, list(_constants(self._function)), str(signature), tools, target)
        return folder / f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}"


@functools.cache
def cache_folder() -> Path | None:
    """The first usable place. Its files are run as code, so nobody else may write to it."""
    for folder in _candidate_folders():
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = folder.stat()
            shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            owned = status.st_uid == folder.lstat().st_uid == os.geteuid()
            if owned and not shared and os.access(folder, os.W_OK):
                return folder
    return None


def _lock_patiently(descriptor: int) -> None:
    """Gives up in the end, since a holder that is stopped must not stop everyone."""
    for _ in range(_LOCK_TRIES):
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(_LOCK_PAUSE_S)
    return None


def _candidate_folders() -> Iterator[Path]:
    if chosen := os.environ.get(FOLDER_VARIABLE):
        yield Path(chosen)
        return
    if caches := os.environ.get("XDG_CACHE_HOME"):
        yield Path(caches, "embedserve-kernels")
    # The account's home and not $HOME, which worker processes are often given a throwaway of.
    with contextlib.suppress(KeyError):
        yield Path(pwd.getpwuid(os.geteuid()).pw_dir, ".cache", "embedserve-kernels")
    with contextlib.suppress(OSError):
        yield Path(tempfile.gettempdir(), f"embedserve-kernels-{os.geteuid()}")


@functools.cache
def _hash_sources(folder: Path) -> str:
    """A hash of the files in `folder` that can hold compiled code."""
    sources = (path.read_bytes() for path in sorted(folder.glob("*.py")) if path.is_file())
    compiled = (text for text in sources if b"embedserve_kernels.cpu" in text or b"numba" in text)
    return hashlib.sha256(b"\0".join(compiled)).hexdigest()


def _constants(function: Callable[..., Any]) -> Iterator[object]:
    """The global numbers that get frozen into a kernel: they may be imported from anywhere."""
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        if isinstance(value, int | float | np.generic | np.ndarray):
            yield name, np.asarray(value).tolist()
        elif (helper := getattr(value, "py_func", function)) is not function:
            yield from _constants(helper)
