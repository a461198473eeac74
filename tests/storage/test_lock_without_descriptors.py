import os
import resource
from contextlib import closing, contextmanager

import pytest

from embedserve.core.errors import Unavailable
from embedserve.engine.storage.disk import REAL_DISK
from embedserve.engine.storage.locks import Lock


@contextmanager
def no_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, hard))
    try:
        with pytest.raises(OSError, match="Too many open files"):
            os.open(os.devnull, os.O_RDONLY)
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_a_process_that_can_open_no_file_still_knows_whether_it_has_its_lock(tmp_path):
    with closing(Lock(REAL_DISK, tmp_path / "lock")) as lock:
        lock.wait()
        lock.sign()
        with no_descriptors():
            lock.check()
        lock.path.write_text("0" * 32)
        with no_descriptors(), pytest.raises(Unavailable, match="another owner"):
            lock.check()
