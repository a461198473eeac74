import secrets
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from embedserve.cli.app import run
from embedserve.core.definition import define_table
from embedserve.formats import Reading
from embedserve.formats.batches import Inputs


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
        inputs = Inputs([Path(path) for path in paths], Reading(**reading))
        table = define_table("t", inputs.files[0].dim, dtype or inputs.files[0].dtype)
        inputs.check(table, lambda done: None)
        keys, rows, _ = zip(*inputs.batches(table, lambda done: None), strict=True)
        return np.concatenate(keys).tolist(), np.concatenate(rows).tolist()

    return read


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("embedserve.formats.source.PART_BYTES", 40)
    monkeypatch.setattr("embedserve.formats.csv_file._BLOCK_CHARACTERS", 64)


class Importer:
    """The command, on the client in this process."""

    def __init__(self, words, client, name, capsys):
        self.words, self.client, self.name, self.capsys = words, client, name, capsys

    def refusal(self, *words):
        assert run([*self.words, *words]) == 1
        assert self.name not in [table.name for table in self.client.list_tables()]
        return self.capsys.readouterr().err

    def gives(self, expected, *words):
        assert (run([*self.words, *words]), self.capsys.readouterr().err) == (0, "")
        table = self.client.table(self.name)
        assert (table.count(), table.get(expected[0]).tolist()) == (len(expected[0]), expected[1])
        table.drop()


@pytest.fixture
def importer(client, name, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("embedserve.cli.options.Client", lambda *_, **__: nullcontext(client))
    return Importer(["import", name], client, name, capsys)
