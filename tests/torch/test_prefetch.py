import pytest
import torch
from torch import tensor

from embedserve.torch import Embedding, EmbeddingBag
from embedserve.torch.modules.reader import MAX_PREFETCHES, MAX_STALE_STEPS

GIVEN = tensor([[1]])


def prefetch_then_change(module, *arguments):
    """Afterwards, a prefetched row is 0 and a fresh one is 5."""
    module.prefetch(*arguments)
    module._reader._thread.submit(lambda: None).result()
    module.table.set([1], [[5]])


@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
def test_a_prefetch_serves_one_equal_call_and_trains(counter, kind):
    module = kind(counter())
    prefetch_then_change(module, GIVEN)
    assert module(tensor([[1, 1]])).mean() == 5
    output = module(GIVEN.clone())
    assert output == 0
    output.backward()
    assert module(GIVEN) == 4


def test_other_bags_of_the_same_keys_are_read_anew(counter):
    module, flat = EmbeddingBag(counter(), mode="sum"), tensor([1, 1])
    prefetch_then_change(module, flat, tensor([0]), torch.ones(2))
    assert module(flat, tensor([0, 1]), torch.ones(2)).sum() == 10
    assert module(flat, tensor([0]), tensor([1.0, 2])) == 15
    assert module(flat, tensor([0])) == 10
    assert module(flat, tensor([0]), torch.ones(2)) == 0


def test_deterministic_mode_does_not_prefetch(counter):
    module = Embedding(counter(deterministic=True))
    prefetch_then_change(module, GIVEN)
    assert module(GIVEN) == 5


@pytest.mark.parametrize(("steps", "expected"), [(MAX_STALE_STEPS, 0), (MAX_STALE_STEPS + 1, 5)])
def test_an_old_prefetch_is_not_used(counter, steps, expected):
    module = Embedding(counter())
    prefetch_then_change(module, GIVEN)
    for _ in range(steps):
        module.job.step()
    assert module(GIVEN) == expected


def test_unused_prefetches_do_not_pile_up(counter):
    module = Embedding(counter())
    prefetch_then_change(module, GIVEN)
    for _ in range(MAX_PREFETCHES):
        module.prefetch(tensor([2]))
    assert module(GIVEN) == 5


def test_a_failed_prefetch_is_raised_by_its_call(counter):
    module = Embedding(counter())
    module.table.drop()
    module.prefetch(GIVEN)
    with pytest.raises(LookupError, match=module.table.name):
        module(GIVEN)
