"""The pods' own commands and the image's settings, outside a container and with no way out."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from embedserve import Client, Tls
from tests.cluster.processes import agent_ports
from tests.deploy.manifests import SETTINGS, container, groups, image_environment, variables
from tests.deploy.tools import DEPLOY, run
from tests.support.checks import refused
from tests.support.system import isolated

WORKER = "127.0.0.2"


@contextmanager
def pod(group, root, *ray_flags):
    """`root` stands in for the container's file system."""
    environment = os.environ | image_environment() | variables(group)
    environment |= {
        "PATH": f"{DEPLOY}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "TMPDIR": str(root),
        "RAY_AUTH_TOKEN": "what-kuberay-would-generate",
        "EMBEDSERVE_CONFIG": str(root / SETTINGS.name),
        "EMBEDSERVE_SHARDS": "1",
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", ""),  # or it would compile anew
    }
    command = [
        word.replace("$(RAY_ADDRESS)", "127.0.0.1:6379") for word in container(group)["args"]
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen([*command, *ray_flags], env=environment, **pipes)
    try:
        yield process
    finally:
        process.kill()  # the namespace's end takes its children


@pytest.fixture
def root():
    """Its path is short, since Ray's sockets lie under it."""
    root = Path(tempfile.mkdtemp(dir="/tmp"))
    settings = SETTINGS.read_text()
    for folder in ("/etc/embedserve", "/var/lib/embedserve"):
        settings = settings.replace(folder, str(root))
    (root / SETTINGS.name).write_text(settings)
    yield root
    shutil.rmtree(root, ignore_errors=True)


@isolated
def test_a_head_and_a_worker_serve_over_tls_and_stop_cleanly(root, patient):
    secrets = root / "secrets"
    run(DEPLOY / "make-secrets", secrets)
    tokens = dict(line.split(":") for line in (secrets / "tokens").read_text().split())
    tls = Tls(secrets / "tls.crt")
    head_group, worker_group = groups("cpu")

    # On one machine, the nodes need ports of their own.
    ports = ["--node-manager-port=6381", "--min-worker-port=20000", "--max-worker-port=20099"]
    with pod(head_group, root, "--node-ip-address=127.0.0.1", *ports, *agent_ports(0)) as head:
        assert "waiting for 1 worker(s)\n" in head.stderr
        with pod(worker_group, root, f"--node-ip-address={WORKER}", *agent_ports(1)) as worker:
            assert head.stdout.readline() == "ready on 0.0.0.0:50051\n"
            with Client("127.0.0.1:50051", token=tokens["write"], tls=tls) as client:
                items = client.create_table("items", 2)
                items.add([7], [[1, 2]])
                assert items.get([7]).tolist() == [[1, 2]]
                assert client.is_direct
                assert [shard.node for shard in client.status().shards] == [WORKER]
            with refused("UNAUTHENTICATED", "token"), Client("127.0.0.1:50051", tls=tls) as client:
                client.table("items")
            listening = run("ss", "-ltnH").stdout
            assert ":9500 " in listening and ":9600 " in listening
            assert ":8265 " not in listening

            # As when the cluster is deleted. The worker must outlast the gateway's last call.
            worker.terminate()
            head.terminate()
            assert head.wait() == 0
            os.set_blocking(head.stderr.fileno(), False)  # Ray's daemons keep it open
            log = head.stderr.buffer.read().decode()
            assert "stopping" in log
            assert '"warning"' not in log
