"""deploy/client, without installing it. loadtests/installed does that, and checks its size."""

import json
import subprocess
import sys

import numpy as np
import pytest

from embedserve.core.installation import FULL_PACKAGE_MODULES
from tests.deploy import light
from tests.deploy.tools import DEPLOY, ROOT

PROGRAM = """
import contextlib, io, json, numpy as np, embedserve
from embedserve.cli.app import run
from embedserve.formats import export_table, import_table

address, name, file = sys.argv[2:]
client = embedserve.Client([address, address.replace("127.0.0.1", "localhost")])
table = client.table(name)
table.add(embedserve.hash_keys(["a"]), [[1, 2]])
said = {"pooled": table.pool([embedserve.hash_keys(["a", "a"])]).tolist()}
for what, work in {
    "open": embedserve.open,
    "torch": lambda: __import__("embedserve.torch"),
    "import": lambda: import_table(client, name, [file]),
    "export": lambda: export_table(table, file + ".npz"),
}.items():
    try:
        work()
    except ImportError as error:
        said[what] = str(error)
for command in (["digest", name], ["status"], ["serve"], ["export", name, file + ".parquet"]):
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        flags = [] if command == ["serve"] else ["--address", address]
        said[f"command {command[0]}"] = run(command + flags), errors.getvalue()
print(json.dumps(said))
"""


def test_it_has_the_full_packages_ranges_and_nothing_heavy():
    alone, full = light.requirements(DEPLOY / "client"), light.requirements(ROOT)
    assert set(alone) < set(full)
    assert not light.closure(alone) & {"torch", "ray", "numba", "pyarrow"}
    for left_out in set(full) - set(alone):
        assert light.modules_of([left_out.name]) & FULL_PACKAGE_MODULES, left_out


@pytest.mark.routes("direct")
def test_the_client_works_and_the_rest_says_what_to_install(server, new_table, tmp_path):
    np.save(file := tmp_path / "rows.npy", np.ones((1, 2), np.float32))
    arguments = [light.__file__, PROGRAM, server.address, new_table(2).name, file]
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    said = json.loads(done.stdout.splitlines()[-1])
    assert said["pooled"] == [[2, 4]]
    assert said["command digest"] == said["command status"] == [0, ""]
    assert said["torch"].endswith("run `pip install torch`")
    for what in ("open", "import", "export"):
        assert "then `pip install .`" in said[what]
    for status, errors in (said["command serve"], said["command export"]):
        assert status == 1 and errors.count("\n") == 1 and "then `pip install .`" in errors
    assert list(tmp_path.iterdir()) == [file]
