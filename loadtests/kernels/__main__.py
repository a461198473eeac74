"""Time the kernels against torch, after checking their results. Exits 1 if a target is missed."""

import argparse
import importlib
import itertools
import sys

import torch

from loadtests.kernels import fbgemm, limits, lookup, matmul, recommender, rows, threads
from loadtests.kernels.rig import Rig, short
from loadtests.report import Report

PRODUCTS = {f"matmul_{short(dtype)}": dtype for dtype in matmul.DTYPES}
ON_ANY_DEVICE = (*rows.OPERATORS, *PRODUCTS)
PARTS = ("limits", *ON_ANY_DEVICE, *recommender.OPERATORS, "lookup", "threads")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m loadtests.kernels", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "npu"], default="cpu")
    parser.add_argument("--only", nargs="+", choices=PARTS, help="default: all that the device has")
    parser.add_argument("--threads", nargs="+", type=int, help="default: one, then all")
    parser.add_argument("--quick", action="store_true", help="a few shapes, fewer rounds")
    options = parser.parse_args()
    if options.threads and min(options.threads) < 1:
        parser.error("--threads must be at least 1")
    on_cpu = options.device == "cpu"
    parts = options.only or (PARTS if on_cpu else ON_ANY_DEVICE)
    if not on_cpu:
        if others := sorted(set(parts) - set(ON_ANY_DEVICE)):
            parser.error(f"{' and '.join(others)} can be measured only with --device cpu")
        try:
            importlib.import_module("torch_npu")
        except ImportError as error:
            parser.error(f"--device npu needs a working torch_npu: {error}")
    if recommender.OPERATORS.keys() & parts:
        try:
            fbgemm.load()
        except ImportError as error:
            parser.error(f"{error}: run pip install --group bench")

    rig = Rig(torch.device(options.device), rounds=2 if options.quick else 5)
    report = Report("kernels", device=options.device, torch=torch.__version__, quick=options.quick)
    counts = options.threads or sorted({1, torch.get_num_threads() if on_cpu else 1})
    dims = rows.DIMS[::2] if options.quick else rows.DIMS
    if "limits" in parts:
        limits.run(rig, report, counts)
    for count, part in itertools.product(counts, parts):
        torch.set_num_threads(count)
        label = f"{count} thread{'s' * (count > 1)}" if on_cpu else options.device
        if part in PRODUCTS:
            grid = matmul.QUICK_GRID if options.quick else matmul.GRID
            matmul.run(rig, report, PRODUCTS[part], grid, label)
        elif part in rows.OPERATORS:
            rows.run(rig, report, part, dims, label)
        elif part in recommender.OPERATORS:
            recommender.run(rig, report, part, dims, label)
    if "lookup" in parts:
        lookup.run(rig, report, dims)
    if "threads" in parts:
        threads.run(rig, report)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
