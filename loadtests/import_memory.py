"""The peak resident memory of `embedserve import` in each format, at two sizes.

python -m loadtests.import_memory [--rows N] [FORMAT]...
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import safetensors.numpy
import torch

from embedserve import Client
from embedserve.cluster.local import LocalServer
from embedserve.core.dtypes import Array
from embedserve.core.limits import MIB
from loadtests.report import Report

_DIM = 256
_USUAL_ROWS = 250_000
_PIECE_ROWS = 10_000  # the rows repeat after so many, which makes large files quick to write
# A child's peak starts at its parent's size, so a small process in between starts the command.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def _lists(rows: Array) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(rows.ravel(), _DIM)


def _text(path: Path, keys: Array, rows: Array, form: str = "{}") -> None:
    vectors = pc.binary_join(_lists(rows[:_PIECE_ROWS]).cast(pa.list_(pa.string())), ",")
    lines = [form.format(vector) for vector in vectors.to_pylist()]
    with path.open("w") as file:
        file.writelines(f"{key},{lines[key % _PIECE_ROWS]}\n" for key in keys.tolist())


def _word2vec(path: Path, keys: Array, rows: Array) -> None:
    with path.open("wb") as file:
        file.write(f"{len(keys)} {_DIM}\n".encode())
        file.writelines(b"word%d %b" % (key, rows[key].tobytes()) for key in keys.tolist())


_WRITERS: dict[str, Callable[[Path, Array, Array], object]] = {
    "safetensors": lambda path, k, r: safetensors.numpy.save_file({"keys": k, "rows": r}, path),
    "parquet": lambda path, k, r: pq.write_table(pa.table({"id": k, "vector": _lists(r)}), path),
    "npy": lambda path, k, r: np.save(path, r),
    "npz": lambda path, k, r: np.savez(path, keys=k, rows=r),
    "pt": lambda path, k, r: torch.save({"weight": torch.from_numpy(r)}, path),
    "bin": _word2vec,
    "csv": _text,
    "lists.csv": lambda path, k, r: _text(path, k, r, '"[{}]"'),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=list(_WRITERS), metavar="FORMAT")
    parser.add_argument("--rows", type=int, default=_USUAL_ROWS, help="of the smaller file")
    arguments = parser.parse_args()
    report = Report("import_memory", dim=_DIM, rows=arguments.rows)
    piece = np.random.default_rng(0).normal(size=(_PIECE_ROWS, _DIM)).round(3).astype(np.float32)
    results = []
    with (
        LocalServer("--shards", "1", "--in-memory") as server,
        Client(server.address) as client,
        tempfile.TemporaryDirectory() as folder,
    ):
        for format in arguments.formats:
            path, peaks = Path(folder, f"rows.{format}"), []
            for count in (arguments.rows, 10 * arguments.rows):
                _WRITERS[format](path, np.arange(count), np.resize(piece, (count, _DIM)))
                peaks.append(_peak_mib(server.address, path))
                assert client.table("rows").count() == count
                client.drop_table("rows")
            size = path.stat().st_size / MIB
            results.append(
                {"file": format, "usual": peaks[0], "10 times": peaks[1], "its MiB": size}
            )
            print(results[-1], flush=True)
            report.at_most(f"{format}: ten times over usual", peaks[1] / peaks[0], 1.25)
            path.unlink()
    report.table("peak resident MiB", results)
    return report.finish()


def _peak_mib(address: str, path: Path) -> float:
    command = [sys.executable, "-m", "embedserve", "import", "rows", str(path)]
    command += ["--address", address, *(["--hash-keys"] if path.suffix == ".bin" else [])]
    return int(subprocess.check_output([sys.executable, "-c", _MEASURE, *command])) / 1024


if __name__ == "__main__":
    sys.exit(main())
