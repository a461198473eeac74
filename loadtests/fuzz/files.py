"""The stored fixtures' logs and images, edited, through recovery and a restore.

The checksums are mended after an edit, or hardly any would get past them.
"""

import shutil
import struct
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from xxhash import xxh3_64_intdigest

from embedserve import Error
from embedserve.engine.storage.data_directory import DataDirectory
from embedserve.engine.storage.jobs import directly
from embedserve.engine.storage.records import FILE_HEADER_BYTES, RECORD_HEADER_BYTES
from embedserve.engine.storage.shard_storage import ShardStorage
from loadtests.fuzz.guard import guarded_device

_FIXTURES = Path(__file__).parents[2] / "tests/storage/fixtures/version-1"
_FILES = sorted(
    path
    for pattern in ("*/gen*/shard-0000/*-0*", "*/snapshots/*/shard-0000")
    for path in _FIXTURES.glob(pattern)
)
_EDIT = struct.Struct("<HB")
_SCRATCH = "/dev/shm" if Path("/dev/shm").is_dir() else None  # recovery syncs a lot


def run(data: bytes) -> None:
    """`data` is a byte that picks the file, then edits: an offset and a byte each."""
    if not data:
        return
    file = _FILES[data[0] % len(_FILES)]
    fixture, *inside = file.relative_to(_FIXTURES).parts
    content = bytearray(file.read_bytes())
    for offset, byte in _EDIT.iter_unpack(data[1 : len(data) - (len(data) - 1) % _EDIT.size]):
        content[offset % len(content)] = byte
    with tempfile.TemporaryDirectory(dir=_SCRATCH) as scratch:
        root = Path(shutil.copytree(_FIXTURES / fixture, Path(scratch, "data")))
        root.joinpath(*inside).write_bytes(_resealed(content))
        with suppress(Error):
            _open(root, restoring="snapshots" in inside)


def seeds() -> Iterator[bytes]:
    """For each file, edits that change one of its digits, which say the shapes and sizes."""
    for number, file in enumerate(_FILES):
        content = file.read_bytes()
        digits = [at for at, byte in enumerate(content) if chr(byte) in "0123456789"]
        for at in digits[:: max(1, len(digits) // 40)]:
            yield bytes([number]) + _EDIT.pack(at, ord("1") + (content[at] + 1) % 9)


def _open(root: Path, *, restoring: bool) -> None:
    with closing(DataDirectory.open(root, None, 1)) as directory:
        place = (root, 0, directory.shard_count)
        with closing(
            ShardStorage.open(*place, guarded_device(), "interval", directory.run)
        ) as shard:
            if restoring:
                folder, saved, _ = directory.find_snapshot("midway")
                shard.prepare_restore(folder, shard.store.catalog.restore(saved.tables), directly)
            shard.store.check_integrity()


def _resealed(content: bytearray) -> bytearray:
    start = FILE_HEADER_BYTES
    while (payload_start := start + RECORD_HEADER_BYTES) <= len(content):
        end = payload_start + struct.unpack_from("<Q", content, start + 24)[0]
        checksum = xxh3_64_intdigest(content[start : start + 32] + content[payload_start:end])
        struct.pack_into("<Q", content, start + 32, checksum)
        start = end
    return content
