"""torch's wrappers for several ranks, in a process group of one. test_torchrun.py has two."""

import pytest
import torch
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

from embedserve import SGD
from embedserve.torch import convert
from tests.support.checks import refused
from tests.torch.twins import DIM, RATE, ROWS, assert_close, keys, rows_of

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(scope="module", autouse=True)
def process_group():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.fixture
def local():
    return nn.Sequential(nn.EmbeddingBag(ROWS, DIM), nn.Linear(DIM, 1))


@pytest.mark.parametrize(
    "option", ["find_unused_parameters", "static_graph", "gradient_as_bucket_view"]
)
def test_distributed_data_parallel_trains_as_the_local_model(local, converted, job, option):
    model = DistributedDataParallel(converted(local), **{option: True})
    optimizers = [job.optimizer(), *(torch.optim.SGD(m.parameters(), RATE) for m in (model, local))]
    for given in keys(3, 8, 4):
        model(given).sin().mean().backward(), local(given).sin().mean().backward()
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
    job.flush()
    assert_close(rows_of(model.module[0].table), local[0].weight.data)
    assert_close(model.module[1].weight, local[1].weight)


def test_a_model_is_converted_before_it_is_wrapped(local, client, job):
    with refused("INVALID_ARGUMENT", "DistributedDataParallel.*convert it first"):
        convert(DistributedDataParallel(local), client, job, optimizer=SGD(RATE))


def test_data_parallel_is_refused(local, converted):
    with refused("FAILED_PRECONDITION", "use DistributedDataParallel"):
        converted(local)[0]._replicate_for_data_parallel()  # its first step, on several GPUs


def test_distributed_checkpoints_take_the_dense_part(local, converted):
    model = DistributedDataParallel(converted(local))
    dense = torch.optim.Adam(model.parameters())
    model(keys(8, 4)).sum().backward(), dense.step(), dense.zero_grad()
    weights, state = get_state_dict(model, dense)
    assert list(weights) == ["1.weight", "1.bias"]
    set_state_dict(model, dense, model_state_dict=weights, optim_state_dict=state)
