"""How long a new process takes to its first push and read by `embedserve.open()`.

python -m loadtests.opening
"""

import statistics
import subprocess
import sys
import time

from loadtests.report import Report

_ROUNDS = 7
_IMPORT_TORCH = "import torch"
_OPEN = """
import embedserve
with embedserve.open() as client:
    table = client.create_table("items", 2)
    table.add([7], [[1, 2]])
    assert table.get([7]).tolist() == [[1, 2]]
"""


def main() -> int:
    report = Report("opening")
    _seconds(_OPEN)  # which caches the kernels
    rounds = [
        {"torch s": _seconds(_IMPORT_TORCH), "open s": _seconds(_OPEN)} for _ in range(_ROUNDS)
    ]
    report.table("whole processes, in turn", rounds)
    ratio = statistics.median(each["open s"] / each["torch s"] for each in rounds)
    report.at_most("open() and its first calls, over the import of torch", ratio, 2.5)
    return report.finish()


def _seconds(program: str) -> float:
    began_s = time.perf_counter()
    subprocess.run([sys.executable, "-c", program], check=True)
    return time.perf_counter() - began_s


if __name__ == "__main__":
    sys.exit(main())
