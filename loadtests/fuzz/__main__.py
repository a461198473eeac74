"""python -m loadtests.fuzz requests|files|frames [SECONDS]"""

import argparse
import importlib
import os
import tempfile
from pathlib import Path

import atheris

_WITH_KERNELS = ("index", "device", "table.initial", "table.digest", "table.repeats")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=["requests", "files", "frames"])
    parser.add_argument("seconds", type=int, nargs="?", default=60)
    arguments = parser.parse_args()
    os.environ["NUMBA_BOUNDSCHECK"] = "1"  # for the key index, which works on arrays
    # Numba compiles from bytecode, so the modules with kernels cannot be instrumented.
    kernels = [f"embedserve.engine.{name}" for name in _WITH_KERNELS]
    with atheris.instrument_imports(include=["embedserve"], exclude=kernels):
        target = importlib.import_module(f"loadtests.fuzz.{arguments.target}")
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(target.seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup(["fuzz", corpus, f"-max_total_time={arguments.seconds}"], target.run)
        atheris.Fuzz()


main()
