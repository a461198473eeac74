"""Runs the programs of examples/node."""

import json
import os
import subprocess
from contextlib import contextmanager

from tests.deploy.tools import ROOT, TOOLS, find
from tests.support.system import require

EXAMPLE = ROOT / "examples/node"
_MODULES = TOOLS / "node" / "node_modules"


def environment_for(address, token=None, tls=None):
    require(_MODULES.exists(), "the packages of examples/node, which .ci/run installs")
    settings = {"ADDRESS": address, "TOKEN": token}
    if tls:
        settings |= {"CA": tls.ca, "CERT": tls.cert, "CERT_KEY": tls.key}
        settings["SERVER_NAME"] = tls.server_name
    given = {f"EMBEDSERVE_{name}": value for name, value in settings.items() if value}
    return {"PATH": os.environ["PATH"], "NODE_PATH": _MODULES, **given}


@contextmanager
def node_ranker(*server):
    """A function that has one rank.js answer a request."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [find("node"), EXAMPLE / "rank.js"]
    with subprocess.Popen(command, env=environment_for(*server), text=True, **pipes) as node:

        def ask(batches):
            print(json.dumps(batches), file=node.stdin, flush=True)
            if line := node.stdout.readline():
                return json.loads(line)
            raise RuntimeError(node.stderr.read())

        yield ask
    assert node.returncode == 0
