"""Each of the interpreter's checks catches a kernel that has the fault."""

import pytest
import torch
import triton.language as tl

from embedserve_kernels.ascend.language import barrier, row_of
from embedserve_kernels.ascend.launch import tile_kernel

from ..cores import Deadlock
from .memory import Race


@pytest.mark.parametrize("operator", ["index_add_", "scatter_rows_", "gather_rows"])
@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_just_outside_the_table_is_caught(backend, operator, index):
    table = torch.zeros(6, 16)[1:5]
    with pytest.raises(Exception, match="outside its arguments"):
        getattr(backend, operator)(table, torch.tensor([index]), torch.ones(1, 16))


@pytest.mark.parametrize("width", [1, 16])
def test_a_false_promise_of_unique_indices_is_a_race(backend, width):
    table, values = torch.zeros(4, width), torch.ones(3, width)
    with pytest.raises(Race, match="written twice"):
        backend.scatter_rows_(table, torch.tensor([1, 2, 1]), values, unique=True)


def test_a_plain_write_beside_an_atomic_is_a_race():
    @tile_kernel
    def mixed(cell):
        if tl.program_id(0) == 0:
            tl.store(cell, 1.0)
        else:
            tl.atomic_add(cell, 1.0)

    with pytest.raises(Race, match="written twice"):
        mixed.launch(2, torch.zeros(1))


def test_reading_what_another_core_writes_is_a_race():
    @tile_kernel
    def shift(cells):
        tl.store(cells + tl.program_id(0), tl.load(cells + tl.program_id(0) + 1))

    with pytest.raises(Race, match="another writes"):
        shift.launch(2, torch.zeros(3))


def test_a_barrier_orders_two_writes_unless_a_core_misses_it():
    @tile_kernel
    def overwrite(cells, waiting: tl.int32):
        tl.store(cells + tl.program_id(0), 1.0)
        if tl.program_id(0) < waiting:
            barrier()
        tl.store(cells + 2 - tl.program_id(0), 2.0)

    cells = torch.zeros(3)
    overwrite.launch(3, cells, 3)
    assert cells.tolist() == [2, 2, 2]
    with pytest.raises(Deadlock):
        overwrite.launch(3, cells, 2)
    with pytest.raises(Race):
        overwrite.launch(3, cells, 0)


def test_a_kernel_that_relies_on_the_order_of_cores_goes_wrong():
    @tile_kernel
    def take_a_number(counter, numbers):
        tl.store(numbers + tl.program_id(0), tl.atomic_add(counter, 1))

    numbers = torch.zeros(56, dtype=torch.int32)
    take_a_number.launch(56, torch.zeros(1, dtype=torch.int32), numbers)
    assert numbers.tolist() != sorted(numbers.tolist()) == list(range(56))


def test_a_slice_outside_its_tile_is_caught():
    @tile_kernel
    def past_the_end(out):
        tl.store(out + tl.arange(0, 8), row_of(tl.zeros((4, 8), tl.float32), 4))

    with pytest.raises(Exception, match="outside a tile"):
        past_the_end.launch(1, torch.zeros(8))
