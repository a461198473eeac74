"""Pooling and optimizer steps at sizes that the conformance suite does not reach."""

from typing import get_args

import pytest
import torch

from embedserve_kernels import Optimizer, Rule
from embedserve_kernels.ascend import AscendBackend
from embedserve_kernels.ascend.chips import CHIPS
from embedserve_kernels.cpu import CpuBackend

from .interpreter import recent_launches
from .test_against_cpu import SMALL, every_split


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@every_split
def test_pooling_equals_the_cpu_backend_bit_for_bit(chip, count, width):
    source, indices = torch.randn(11, width), torch.randint(11, (count + 12,))
    offsets, weights = torch.tensor([0, *range(13, count + 13)]), torch.randn(len(indices))
    got, expected = torch.empty(2, count, width)
    AscendBackend(chip, "cpu").pool_rows(source, indices, offsets, got, weights=weights)
    CpuBackend().pool_rows(source, indices, offsets, expected, weights=weights)
    assert torch.equal(got, expected)


def test_bag_offsets_come_in_blocks():
    source, indices = torch.randn(11, 8), torch.randint(11, (3 * 130,))
    offsets, out = torch.arange(len(indices) + 1), torch.empty(len(indices), 8)
    AscendBackend(SMALL, "cpu").pool_rows(source, indices, offsets, out)
    assert torch.equal(out, source[indices])
    assert recent_launches[-1].transfers("offsets", "read") == 2 * SMALL.vector_cores


@pytest.mark.parametrize("kind", get_args(Optimizer))
def test_steps_on_rows_of_several_tiles_are_the_same_on_any_chip(kind):
    width, indices = 2 * 2048 + 70, torch.tensor([2, 0, 2, 3, 2, 2])
    rule, results = Rule(kind, 0.1, 0.01, eps=0.01, beta1=0), []
    start, gradients = torch.randn(4, width), torch.randn(6, width)
    for backend in (AscendBackend(SMALL, "cpu"), AscendBackend(CHIPS[1], "cpu"), CpuBackend()):
        table = start.clone()
        state = None if kind == "sgd" else torch.ones(4, rule.state_width(width))
        backend.apply_gradients_(table, state, indices, gradients, rule)
        results.append((table, state))
    small, large, cpu = results
    torch.testing.assert_close(small, large, rtol=0, atol=0)
    torch.testing.assert_close(small, cpu)


@pytest.mark.parametrize("beta2", [0.99, 0.999999])
def test_adams_bias_correction_keeps_its_digits_at_every_age(beta2):
    counts = torch.tensor([0, 1, 11, 12, 100, 10**4, 10**6, 2**24])
    rule, results = Rule("adam", 1, beta2=beta2), []
    for backend in (AscendBackend(SMALL, "cpu"), CpuBackend()):
        table, state = torch.zeros(8, 1), torch.zeros(8, 3)
        state[:, 2] = counts
        backend.apply_gradients_(table, state, torch.arange(8), torch.ones(8, 1), rule)
        results.append(table)
    torch.testing.assert_close(*results, rtol=2e-6, atol=0)


@pytest.mark.parametrize("kind", ["rowwise_adagrad", "adam"])
def test_a_step_moves_each_gradient_row_and_state_once(backend, kind):
    rule = Rule(kind, 0.1)
    table, state = torch.zeros(7, 16), torch.zeros(7, rule.state_width(16))
    backend.apply_gradients_(table, state, torch.arange(40) % 7, torch.ones(40, 16), rule)
    launch = recent_launches[-1]
    assert launch.count("gradients", "read") == 40 * 16
    for name, tensor in (("target", table), ("state", state)):
        assert launch.count(name, "read") == launch.count(name, "write") == tensor.numel()
