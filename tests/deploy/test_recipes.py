"""The loop of docs/deploy.md, as it is written, on a follower with the settings of its pods."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from embedserve import Client, Tls
from embedserve.cluster.local import LocalServer
from loadtests.durability.victim import free_port, wait_until
from loadtests.failover.traffic import DIM, Traffic
from tests.deploy.manifests import follower, variables
from tests.deploy.tools import DEPLOY, ROOT, run
from tests.support.in_process import InProcessServer
from tests.support.node import node_ranker

RECIPE = re.search(r"^for address in .*?^done$", (ROOT / "docs/deploy.md").read_text(), re.M | re.S)
# The test stops the server, and lets the loop go on before it starts it again.
RESTART = 'restart() { echo "$1"; read -r _; }'


def test_no_read_fails_while_each_server_restarts_with_other_shards(tmp_path):
    run(DEPLOY / "make-secrets", secrets := tmp_path / "secrets")
    tokens = dict(line.split(":") for line in (secrets / "tokens").read_text().split())
    tls = Tls(secrets / "tls.crt", server_name="localhost")
    addresses = copy_at, primary_at = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    following = {
        name: value.replace("/etc/embedserve", str(tmp_path))
        for name, value in variables(follower()).items()
        if name.startswith("EMBEDSERVE_FOLLOW_")
    }
    following |= dict([(secrets / "follower.env").read_text().strip().split("=")])
    following = {name.removeprefix("EMBEDSERVE_").lower(): text for name, text in following.items()}
    settings = {copy_at: following | {"follow": primary_at}, primary_at: {}}

    with ExitStack() as stack:

        def start(address, shards):
            own = {"shards": shards, "data_dir": tmp_path / address[-5:], "tls_cert": tls.ca}
            own |= {"tls_key": secrets / "tls.key", "tokens_file": secrets / "tokens"}
            own |= settings[address]
            if (address, shards) != (copy_at, 2):  # one start of Ray is enough
                return stack.enter_context(InProcessServer(listen=address, **own))
            given = {f"EMBEDSERVE_{key.upper()}": str(value) for key, value in own.items()}
            server = LocalServer("--listen", address, environment=os.environ | given)
            return stack.enter_context(server)

        def connect(address, role, **options):
            return stack.enter_context(Client(address, token=tokens[role], tls=tls, **options))

        servers = {address: start(address, 1) for address in reversed(addresses)}
        table = connect(addresses, "write").create_table("rising", DIM)
        copy = connect(copy_at, "read")
        wait_until(copy.list_tables, "the follower has the table")
        ranker = connect(addresses, "read", timeout_s=60).table(table.name)
        in_node = stack.enter_context(node_ranker(copy_at, tokens["read"], tls))
        request = {table.name: {"keys": list(range(8)), "offsets": [0, 8], "mean": True}}
        in_node(request)

        environment = os.environ | {"FOLLOWERS": copy_at, "PRIMARY": primary_at}
        environment |= {"EMBEDSERVE_TOKEN": tokens["read"], "EMBEDSERVE_CA": str(tls.ca)}
        environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        command = ["bash", "-ec", f"{RESTART}\n{RECIPE[0]}"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with Traffic(table, {"ranker": ranker}, pause_s=0.02) as traffic:
            loop = stack.enter_context(subprocess.Popen(command, env=environment, **pipes))
            stack.callback(loop.kill)
            for address in addresses:
                assert loop.stdout.readline() == f"{address}\n"
                servers[address].stop()
                ranker.get([0])  # which only the other server can answer
                print(file=loop.stdin, flush=True)
                servers[address] = start(address, 2)
            assert loop.wait() == 0
            traffic.await_fresh_rows()
        (tally,) = traffic.take_tallies().values()

        assert tally.reads and (tally.failures, tally.torn) == ([], 0)
        wait_until(lambda: copy.table(table.name).digest() == table.digest(), "the copy is equal")
        assert [len(connect(each, "read").status().shards) for each in addresses] == [2, 2]
        assert in_node(request)[table.name]["rows"] == [[traffic.step] * DIM]
