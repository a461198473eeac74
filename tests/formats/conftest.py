import secrets
from pathlib import Path

import numpy as np
import pytest

from embedserve import Client
from embedserve.core.definition import define_table
from embedserve.formats import Reading
from embedserve.formats.files import File, batches


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address, timeout_s=60) as client:
        yield client


@pytest.fixture
def name(client):
    """For a table that an import is to make."""
    name = f"imported-{secrets.token_hex(4)}"
    yield name
    client.drop_table(name, missing_ok=True)


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Gives the keys and rows that files in the working directory would import, with no server."""
    monkeypatch.chdir(tmp_path)

    def read(*paths, dtype=None, **reading):
        files = [File(Path(path), Reading(**reading)) for path in paths]
        table = define_table("t", files[0].source.dim, dtype or files[0].source.dtype)
        keys, rows, _ = zip(*batches(files, table, lambda done: None), strict=True)
        return np.concatenate(keys).tolist(), np.concatenate(rows).tolist()

    return read


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("embedserve.formats.source.PART_BYTES", 40)
    monkeypatch.setattr("embedserve.formats.text_lines._BLOCK_CHARACTERS", 64)
