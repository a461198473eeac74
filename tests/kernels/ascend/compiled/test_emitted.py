"""What Triton-Ascend emits passes the conformance suite on a CPU, between guard pages."""

import faulthandler
import functools
import mmap
import multiprocessing
import signal

import pytest
import torch
import triton.language as tl

from embedserve_kernels import conformance
from embedserve_kernels.ascend import AscendBackend
from embedserve_kernels.ascend.chips import CHIPS
from embedserve_kernels.ascend.language import load_row
from embedserve_kernels.ascend.launch import tile_kernel
from embedserve_kernels.ascend.tiles import is_narrow

from .compiler import recorded_launches
from .host import RunsAsThreads, launch_fenced, launching_with, needs_mlir, program_of

pytestmark = needs_mlir

NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE, so that 8 GiB can be mapped on a small host
SIDES = ("start", "end")
MAY_RUN_AS_THREADS = ("index_add_", "add_elements_", "apply_gradients_")
MAY_RUN_AS_THREADS += ("scatter_rows_", "scatter_elements_", "gather_rows")


@pytest.mark.parametrize("case", conformance.cases(extended=True), ids=lambda case: case.name)
def test_conformance(case):
    """A stray access ends the process, and pytest then prints the stack."""
    backend = AscendBackend(CHIPS[0], device="cpu")
    try:
        for side in SIDES:
            with launching_with(functools.partial(launch_fenced, side=side)):
                case.run(backend, backend.device)
    except RunsAsThreads:
        narrow = case.operator in MAY_RUN_AS_THREADS and is_narrow(case.setting.width)
        assert narrow or case.operator == "gather_elements"


@pytest.mark.parametrize("unique", [False, True])
def test_an_index_reaches_a_table_that_is_over_32_bits_of_elements_further_up(unique):
    def launch(variant, cores, arguments):
        flat = [given.data_ptr() if torch.is_tensor(given) else given for given in arguments]
        program_of(variant).run(cores, flat)

    backend, far = AscendBackend(CHIPS[0], device="cpu"), 2**32 // 16 + 1
    memory = mmap.mmap(-1, (far + 1) * 32, mmap.MAP_PRIVATE | NO_RESERVE)
    rows = torch.frombuffer(memory, dtype=torch.float16).view(-1, 16)
    indices, ones, sums = torch.tensor([far]), torch.ones(1, 16).half(), torch.empty(1, 16)
    found = torch.empty_like(ones)
    with launching_with(launch):
        backend.index_add_(rows[:1], indices, ones, unique=unique)
        backend.gather_rows(rows[:1], indices, found)
        backend.pool_rows(rows[:1], indices, torch.arange(2), sums)
    assert rows[far:].tolist() == found.tolist() == sums.tolist() == ones.tolist()


@tile_kernel
def sum_rows(source, indices, out, width, FAULT: tl.constexpr):
    """The interpreter would pass "lost mask": it is Triton-Ascend that drops it."""
    lanes = tl.arange(0, 64)
    if FAULT == "lost mask":
        rows = tl.load(indices + tl.arange(0, 2))[:, None]
        across = lanes[None, :]
        total = tl.sum(tl.load(source + rows * width + across, mask=across < width, other=0), 0)
    else:
        total = load_row(source + tl.load(indices) * width, width, 64)
        total += load_row(source + tl.load(indices + 1) * width, width, 64)
    tl.store(out + lanes, total, mask=lanes < width)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("fault", "rows", "side", "exit_code"),
    [
        ("none", [0, 3], "start", 0),
        ("none", [0, 3], "end", 0),
        ("lost mask", [0, 3], "end", -signal.SIGSEGV),
        ("none", [-1, 3], "start", -signal.SIGSEGV),
    ],
)
def test_a_stray_access_hits_a_guard_page(fault, rows, side, exit_code):
    arguments = (torch.ones(4, 60), torch.tensor(rows), torch.zeros(60), 60)
    with recorded_launches() as launches:
        sum_rows.launch(1, *arguments, FAULT=fault)
    ((variant, _),) = launches
    program_of(variant)

    def launch():
        faulthandler.disable()
        launch_fenced(variant, 1, arguments, side=side)

    child = multiprocessing.get_context("fork").Process(target=launch)
    child.start()
    child.join()
    assert child.exitcode == exit_code
