import importlib
import multiprocessing
import subprocess
import sys
from types import SimpleNamespace

import numba
import numpy as np
import pytest

from embedserve_kernels.cpu import cache
from embedserve_kernels.cpu.jit import kernel

HELPER = """
from embedserve_kernels.cpu.jit import inline
@inline
def scale(x):
    return {factor} * x
"""
MAIN = """
from embedserve_kernels.cpu.jit import kernel
from constants import OFFSET
from helper import scale
@kernel
def answer(x):
    return scale(x) + OFFSET
assert not answer.signatures
outcome = [str(answer(10)), "cached" if answer.stats.cache_hits else "compiled"]
print(*outcome)
"""


def import_main(folder):
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(folder))
    return importlib.import_module("main").outcome


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_cache_is_shared_and_never_stale(tmp_path, use_folder):
    use_folder(tmp_path / "cache")
    (tmp_path / "main.py").write_text(MAIN)

    def run(factor, offset, processes=1):
        """In forked processes, which need not import torch and Numba again."""
        (tmp_path / "helper.py").write_text(HELPER.format(factor=factor))
        (tmp_path / "constants.py").write_text(f"OFFSET = {offset}")
        with multiprocessing.get_context("fork").Pool(processes, maxtasksperchild=1) as pool:
            return sorted(pool.map(import_main, [tmp_path] * processes, chunksize=1))

    assert [answer for answer, _ in run(2, 1, processes=2)] == ["21", "21"]
    fresh = [sys.executable, "-B", "-c", "import main"]
    assert subprocess.check_output(fresh, cwd=tmp_path, text=True).split() == ["21", "cached"]
    assert run(3, 1) == [["31", "compiled"]]
    assert run(3, 2) == [["32", "compiled"]]


@pytest.fixture
def use_folder(monkeypatch):
    def use(folder):
        monkeypatch.setenv(cache.FOLDER_VARIABLE, str(folder))
        cache.cache_folder.cache_clear()

    yield use
    cache.cache_folder.cache_clear()


def total(array):
    return array[0] + array[1]


def test_a_damaged_file_is_replaced(tmp_path, use_folder):
    use_folder(tmp_path)
    kernel(total)(np.ones(2))
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    for hits in (0, 1):
        again = kernel(total)
        assert again(np.ones(2)) == 2
        assert len(again.stats.cache_hits) == hits


def test_only_those_who_need_the_same_code_wait_for_a_compiler(tmp_path, use_folder, monkeypatch):
    use_folder(tmp_path)
    kernel(total)(np.ones(2))
    pauses, compiler = [], kernel(total)
    monkeypatch.setattr(cache, "time", SimpleNamespace(sleep=pauses.append))
    under_way = np.ones(2, np.int8)
    with compiler._cache.turn((numba.typeof(under_way),), compiler.targetctx.codegen()):
        cached, other = np.ones(2), np.ones(2, np.int16)
        assert kernel(total)(cached) == kernel(total)(other) == 2
        assert not pauses
        assert kernel(total)(under_way) == 2  # after all of its patience
        assert pauses


def test_nowhere_to_write(tmp_path, use_folder):
    (tmp_path / "file").touch()
    use_folder(tmp_path / "file" / "cache")
    assert kernel(total)(np.ones(2)) == 2


def test_a_folder_that_others_can_write_is_not_used(tmp_path, use_folder):
    tmp_path.chmod(0o777)
    use_folder(tmp_path)
    assert kernel(total)(np.ones(2)) == 2
    assert not list(tmp_path.iterdir())


def test_read_only_arrays_share_a_compilation_but_only_in_kernels():
    ours, users = kernel(total), numba.njit(total)
    for array in (np.frombuffer(np.ones(2).tobytes()), np.ones(2)):
        assert ours(array) == users(array) == 2
    assert (len(ours.signatures), len(users.signatures)) == (1, 2)
