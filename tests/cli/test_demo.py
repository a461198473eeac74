import os
import re
import subprocess
import sys

import pytest

from embedserve import Internal, Table, Writer
from embedserve.cli.tour import Tour


def test_the_demo_ignores_the_users_settings_and_leaves_nothing_behind(tmp_path):
    ended = subprocess.run(
        [sys.executable, "-m", "embedserve", "demo", "--duration", "0.1"],
        cwd=tmp_path,
        env=os.environ | {"EMBEDSERVE_DEVICE": "abacus", "EMBEDSERVE_CONFIG": "absent.toml"},
        capture_output=True,
        text=True,
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    first, second = re.findall(r"\b[0-9a-f]{32}\b", ended.stdout)
    assert first == second
    assert len(re.findall(r"rows/s +p50", ended.stdout)) == 2
    assert re.findall(r"shard (\d) is up", ended.stdout) == ["0", "1"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("faulty", "step", "claim"),
    [
        ([Table], Tour.compare_with_torch, "match torch"),
        ([Writer], Tour.repeat_deterministically, "one digest"),
        ([Table, Writer], Tour.repeat_deterministically, "bit for bit"),
    ],
)
def test_each_check_can_fail(client, server, monkeypatch, faulty, step, claim):
    add = Table.add
    for kind in faulty:
        monkeypatch.setattr(kind, "add", lambda to, keys, values: add(to, keys[1:], values[1:]))
    try:
        with pytest.raises(Internal, match=claim):
            step(Tour(client, client, server.address))
    finally:
        for table in client.list_tables():
            if table.name.startswith("demo-"):
                client.drop_table(table.name)
