"""The `server` that end-to-end tests use is, in this folder, one on interpreted NPUs."""

import os

import pytest

from embedserve import Client
from embedserve.cluster.local import LocalServer

from .serve import COMMAND


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    """With a torch_npu that torch finds and cannot load, and the CANN module that Ray asks."""
    site = tmp_path_factory.mktemp("site")
    (site / "torch_npu-0.dist-info").mkdir()
    for name, text in {
        "acl.py": "def get_soc_name(): return 'Ascend950PR_9579'",
        "torch_npu.py": "raise ImportError('libhccl.so')",
        "torch_npu-0.dist-info/METADATA": "Name: torch_npu\nVersion: 0",
        "torch_npu-0.dist-info/entry_points.txt": "[torch.backends]\nnpu = torch_npu:_autoload",
    }.items():
        (site / name).write_text(text)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}


@pytest.fixture(scope="session")
def server(tmp_path_factory, environment):
    flags = ("--shards", "2", "--data-dir", tmp_path_factory.mktemp("data"))
    with LocalServer(*flags, command=COMMAND, environment=environment) as server:
        yield server
        assert server.stop() == 0
        assert "Traceback" not in server.log


@pytest.fixture
def client(server):
    """One route is enough: both end at the same shards."""
    with Client(server.address, timeout_s=400) as client:
        yield client
