"""At the benchmark's shapes, the kernels move the bytes that their designs do, on every core."""

from itertools import product

import pytest
import torch

from embedserve_kernels.ascend import AscendBackend
from embedserve_kernels.ascend.chips import CHIPS
from embedserve_kernels.backend import SCORE_BLOCK
from loadtests.kernels import matmul, rows
from loadtests.kernels.rig import TABLE_BYTES

from .host import needs_mlir
from .traffic import traffic_of

pytestmark = needs_mlir
every_chip = pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: chip.name)


def distinct(height, count):
    return torch.randperm(count, generator=torch.Generator().manual_seed(0)) * (height // count)


@every_chip
@pytest.mark.parametrize("dtype", rows.DTYPES, ids=str)
@pytest.mark.parametrize("operator", ["index_add_", "scatter_rows_", "gather_rows"])
def test_a_row_operator_moves_each_row_in_once_and_out_once(chip, dtype, operator):
    run = getattr(AscendBackend(chip, "cpu"), operator)
    options = {} if operator == "gather_rows" else {"unique": True}
    for dim in rows.DIMS:
        table = torch.empty(TABLE_BYTES // (dim * dtype.itemsize), dim, dtype=dtype)
        indices, batch = distinct(len(table), rows.BATCH), table.new_empty(rows.BATCH, dim)
        (launch,) = traffic_of(lambda: run(table, indices, batch, **options))  # noqa: B023
        read, written = ("source", "out") if operator == "gather_rows" else ("values", "target")
        assert launch.bytes == {
            ("indices", "load"): indices.nbytes,
            (read, "load"): batch.nbytes,
            (written, "store"): batch.nbytes,
        }
        assert launch.busy_cores == chip.vector_cores


def designed_bytes(chip, a, b, indices, out):
    """The design zeroes `out`, gathers each row once, and reads `b` once for each tile of rows.

    It names no tile. This one is the tallest, up to 128 rows, that leaves half of L1 to `b`.
    """
    tile = max(height for height in (16, 32, 64, 128) if height * a[0].nbytes <= chip.l1_bytes // 2)
    each_row = a[0].nbytes + out[0].nbytes + indices.itemsize
    return out.nbytes + len(indices) * each_row + -(-len(indices) // tile) * b.nbytes


@every_chip
@pytest.mark.parametrize("dtype", matmul.DTYPES, ids=str)
def test_the_fused_operator_is_within_a_tenth_of_its_design(chip, dtype, record_property):
    run, ratios, unzeroed = AscendBackend(chip, "cpu").gather_matmul_scatter, {}, []
    for count, k, n in product(*matmul.GRID):
        height = TABLE_BYTES // (max(k, n) * dtype.itemsize)
        a, b, out = (torch.empty(s, dtype=dtype) for s in ((height, k), (k, n), (height, n)))
        operands = (a, b, distinct(height, count), out)
        (launch,) = traffic_of(lambda: run(*operands, unique=True, zero=True))  # noqa: B023
        assert launch.bytes["out", "store"] == out.nbytes + count * out[0].nbytes
        assert launch.bytes["a", "load"] >= count * a[0].nbytes
        assert launch.bytes["b", "load"] >= b.nbytes
        assert launch.busy_cores >= min(-(-count // 128) * -(-n // 128), chip.cube_cores)
        moved, designed = launch.bytes.total(), designed_bytes(chip, *operands)
        ratios[count, k, n] = moved / designed
        unzeroed.append((moved - out.nbytes) / (designed - out.nbytes))
    record_property("bytes against the design", (min(ratios.values()), max(ratios.values())))
    assert not {shape: ratio for shape, ratio in ratios.items() if ratio > 1.1}
    # Zeroing is most of those bytes, and would hide any waste in the rest.
    assert max(unzeroed) <= {torch.float16: 1.7, torch.float32: 2.2}[dtype]


@every_chip
@pytest.mark.parametrize("dtype", rows.DTYPES, ids=str)
@pytest.mark.parametrize("query_count", [1, 64])
def test_scoring_reads_each_row_once_and_writes_each_score_once(chip, dtype, query_count):
    table, queries = torch.empty(500_000, 64, dtype=dtype), torch.empty(query_count, 64)
    peaks = torch.empty(-(-len(table) // SCORE_BLOCK), query_count)
    scores, run = torch.empty(*peaks.shape, SCORE_BLOCK), AscendBackend(chip, "cpu").score_rows
    (launch,) = traffic_of(lambda: run(table, queries, scores, peaks))
    assert launch.bytes == {
        ("source", "load"): table.nbytes,
        ("queries", "load"): len(peaks) * queries.nbytes,
        ("scores", "store"): scores.nbytes,
        ("peaks", "store"): peaks.nbytes,
    }
    assert launch.busy_cores == chip.cube_cores
