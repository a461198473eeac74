import os
import socket
import subprocess
import sys

import pytest
import torch

from embedserve import Adagrad, Normal
from tests.torch.ranks import RATE, STEPS, Model, batch
from tests.torch.twins import DIM, assert_close, rows_of, twin_of


def torchrun(root, module, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} --rdzv-backend static"
    command = [sys.executable, "-m", "torch.distributed.run", *flags.split()]
    command += ["--local-addr", "127.0.0.1", "-m", f"tests.torch.{module}", *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)


@pytest.mark.routes("direct")
def test_two_ranks_train_as_one_local_model_does_and_repeat_exactly(server, new_table, request):
    options = {"optimizer": Adagrad(RATE, eps=1e-3), "deterministic": True}
    tables = [new_table(DIM, initializer=Normal(seed=n % 2), **options) for n in range(4)]
    local = Model(twin_of(tables[0]), twin_of(tables[1], torch.nn.EmbeddingBag))
    weights = [local.users.weight, local.histories.weight]
    optimizers = [
        torch.optim.Adagrad(weights, RATE, eps=1e-3),
        torch.optim.SGD(local.top.parameters(), RATE),
    ]
    for step in range(STEPS):
        local.zero_grad()
        losses = [local(*batch(step, half, rank)) for half in range(2) for rank in range(2)]
        (sum(losses) / 2).backward()
        for optimizer in optimizers:
            optimizer.step()

    done = torchrun(request.config.rootpath, "ranks", server.address, *(t.name for t in tables))
    assert done.returncode == 0, done.stderr

    for table, again, weight in zip(tables[:2], tables[2:], weights, strict=True):
        assert_close(rows_of(table), weight.data)
        assert table.digest(state=True) == again.digest(state=True)
        assert table.groups() == []


@pytest.mark.routes("direct")
def test_a_run_that_is_killed_and_resumed_ends_with_the_same_digests(
    server, client, prefix, request, tmp_path
):
    arguments = request.config.rootpath, "resumed", server.address, prefix, tmp_path

    def digests(run):
        return [
            client.table(f"{prefix}{run}.{name}").digest(state=True)
            for name in ("users", "histories")
        ]

    first = torchrun(*arguments, "first")
    assert "SIGKILL" in first.stderr, first.stderr
    assert client.table(f"{prefix}killed.users").groups()[0].next_steps == [7, 7]
    assert digests("killed") != digests("whole")
    second = torchrun(*arguments, "second")
    assert (second.returncode, second.stdout.count("killed. begins at step 4")) == (0, 2), (
        second.stderr
    )
    assert digests("killed") == digests("whole")
