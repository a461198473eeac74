"""Time the kernels against torch, after checking their results. Exits 1 if a target is missed."""

import argparse
import importlib
import sys

import torch

from loadtests.kernels import fbgemm, matmul, recommender, rows
from loadtests.kernels.rig import Rig, short
from loadtests.report import Report

PRODUCTS = {f"matmul_{short(dtype)}": dtype for dtype in matmul.DTYPES}


def main() -> int:
    parts = [*rows.OPERATORS, *PRODUCTS]
    parser = argparse.ArgumentParser(prog="python -m loadtests.kernels", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "npu"], default="cpu")
    parser.add_argument(
        "--only", nargs="+", choices=[*parts, *recommender.OPERATORS], default=parts
    )
    parser.add_argument("--threads", nargs="+", type=int, help="default: one, then all")
    parser.add_argument("--quick", action="store_true", help="a few shapes, fewer rounds")
    options = parser.parse_args()
    if options.threads and min(options.threads) < 1:
        parser.error("--threads must be at least 1")
    on_cpu = options.device == "cpu"
    if not on_cpu:
        try:
            importlib.import_module("torch_npu")
        except ImportError as error:
            parser.error(f"--device npu needs a working torch_npu: {error}")
    if recommender.OPERATORS.keys() & options.only:
        if not on_cpu:
            parser.error("FBGEMM, the peer for pooling and Adagrad, needs --device cpu")
        try:
            fbgemm.load()
        except ImportError as error:
            parser.error(f"{error}: run pip install -r requirements-bench.txt")

    rig = Rig(torch.device(options.device), rounds=2 if options.quick else 5)
    report = Report("kernels", device=options.device, torch=torch.__version__, quick=options.quick)
    for threads in options.threads or sorted({1, torch.get_num_threads() if on_cpu else 1}):
        torch.set_num_threads(threads)
        label = f"{threads} thread{'s' * (threads > 1)}" if on_cpu else options.device
        for part in options.only:
            if part in PRODUCTS:
                grid = matmul.QUICK_GRID if options.quick else matmul.GRID
                matmul.run(rig, report, PRODUCTS[part], grid, label)
            else:
                run = recommender.run if part in recommender.OPERATORS else rows.run
                run(rig, report, part, rows.DIMS[::2] if options.quick else rows.DIMS, label)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
