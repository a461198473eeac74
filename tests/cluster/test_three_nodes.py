"""`--ray-address`, on three nodes in a network with no way out. They end with that network."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from embedserve.cluster.ray_session import private_environment
from loadtests.durability.victim import Victim, running_processes, wait_until
from loadtests.durability.writers import Writers
from tests.cluster.processes import agent_ports
from tests.support.system import isolated, session_of

HOSTS = ["127.0.0.1", "127.0.0.2", "127.0.0.3"]
HEAD = f"{HOSTS[0]}:6379"
QUICK_HEALTH_CHECKS = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "5000",
    "RAY_health_check_failure_threshold": "4",
}


def start_node(number, home):
    """Returns the process that led the session in which the node runs."""
    head = ["--head", "--include-dashboard=false", f"--temp-dir={home}"]
    command = [
        *(sys.executable, "-m", "ray.scripts.scripts", "start"),
        *([f"--address={HEAD}"] if number else head),
        *(f"--node-ip-address={HOSTS[number]}", "--num-cpus=1", "--num-gpus=0"),
        f"--object-store-memory={100 << 20}",
        f"--min-worker-port={11_000 + 100 * number}",
        f"--max-worker-port={11_099 + 100 * number}",
        *agent_ports(number),
    ]
    # Only the head can be bound to loopback: Ray refuses to join a cluster under that setting.
    joining = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"} if number else {}
    leader = subprocess.Popen(command, env=os.environ | joining, start_new_session=True)
    assert leader.wait() == 0
    return leader


@isolated
def test_a_lost_nodes_shard_comes_back_on_another_with_nothing_lost(tmp_path, monkeypatch):
    # A short path, since Ray's sockets lie under it.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        for name, value in (private_environment(Path(home)) | QUICK_HEALTH_CHECKS).items():
            monkeypatch.setenv(name, value)
        nodes = {host: start_node(number, home) for number, host in enumerate(HOSTS)}
        flags = ("--shards", "3", "--ray-address", HEAD, "--fsync", "always", "--spare")
        with Victim(*flags, "--data-dir", tmp_path) as victim:
            before = victim.shards()
            assert sorted(shard.node for shard in before) == HOSTS
            with Writers(victim.address, "items", seed=2) as writers:
                writers.await_progress()
                wait_until(lambda: victim.server.log.count("spare process is ready") >= 3, "spares")
                for pid in session_of(nodes[HOSTS[2]]):
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                wait_until(lambda: HOSTS[2] not in {s.node for s in victim.shards()}, "it moved")
                writers.await_progress()
                assert writers.finish() == 0
            pids = {shard.pid for shard in victim.shards()}
            assert len(pids & {shard.pid for shard in before}) == 2

            victim.kill()
            wait_until(lambda: not pids & running_processes().keys(), "its shards have gone too")
