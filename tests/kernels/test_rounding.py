"""Stochastic rounding has no bias, and depends on nothing but the seed, key, column and count."""

import pytest
import torch

from embedserve_kernels import Rule, apply_gradients_

every_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def stochastic(lr=1.0, seed=0):
    return Rule("sgd", lr=lr, rounding="stochastic", seed=seed)


def went_up(dtype, start, fraction, *, rows=512, width=257, count=0, seed=0, keys=None):
    """Which elements moved, after a step of `fraction` of the way to the next larger magnitude."""
    table = torch.full((rows, width), start, dtype=dtype)
    here, there = table[0, 0].item(), (table[0, :1].view(torch.int16) + 1).view(dtype).item()
    gradients = torch.full((rows, width), (here - there) * fraction)
    counts = torch.full((rows, 1), float(count))
    apply_gradients_(table, counts, torch.arange(rows), gradients, stochastic(seed=seed), keys=keys)
    assert ((table == here) | (table == there)).all()
    return table == there


def assert_share(events, expected):
    """Within five standard deviations of independent draws."""
    deviation = (expected * (1 - expected) / events.numel()) ** 0.5
    assert events.double().mean().item() == pytest.approx(expected, abs=5 * deviation)


@every_half
@pytest.mark.parametrize("start", [1.0, -3.5, 1000.0, 2.0**-14, -(2.0**-20), 0.0])
@pytest.mark.parametrize("fraction", [0, 2**-9, 0.25, 0.5, 0.9, 1])
def test_an_element_moves_as_often_as_its_step_is_long(dtype, start, fraction):
    assert_share(went_up(dtype, start, fraction), fraction)


@every_half
def test_draws_are_independent_between_columns_keys_steps_and_seeds(dtype):
    first = went_up(dtype, 1.0, 0.5)
    assert_share(first[:, 1:] == first[:, :-1], 0.5)
    assert_share(first[1:] == first[:-1], 0.5)
    far_keys = torch.arange(512) + 2**32
    for other in ({"count": 1}, {"seed": 1}, {"seed": 2**32}, {"keys": far_keys}):
        assert_share(first == went_up(dtype, 1.0, 0.5, **other), 0.5)


@every_half
def test_a_row_draws_by_its_key_wherever_it_lies(dtype):
    shuffled = torch.randperm(512, generator=torch.Generator().manual_seed(0))
    assert torch.equal(went_up(dtype, 1.0, 0.5, keys=shuffled), went_up(dtype, 1.0, 0.5)[shuffled])


@pytest.mark.parametrize("width", [1, 64])
def test_steps_too_small_for_bfloat16_add_up(width):
    rows, ones = torch.arange(200), torch.ones(200, width)
    table, stuck, counts = ones.bfloat16(), ones.bfloat16(), torch.zeros(200, 1)
    for _ in range(500):
        apply_gradients_(table, counts, rows, ones, stochastic(lr=0.001))
        apply_gradients_(stuck, None, rows, ones, Rule("sgd", lr=0.001))
    assert (stuck == 1).all()
    assert table.float().mean().item() == pytest.approx(0.5, abs=0.01)
    assert (table.float() - 0.5).abs().max() < 0.2
    assert (counts == 500).all()


@every_half
def test_a_draw_makes_no_infinity_and_keeps_a_nan(dtype):
    largest = torch.finfo(dtype).max
    table = torch.tensor([[largest], [-largest], [torch.nan]], dtype=dtype).repeat(1, 100)
    outwards = torch.tensor([[-1.0], [1.0], [1.0]]).repeat(1, 100) * largest * 2**-13
    apply_gradients_(table, torch.zeros(3, 1), torch.arange(3), outwards, stochastic())
    assert (table[:2].abs() == largest).all()
    assert table[2].isnan().all()


@pytest.mark.parametrize(
    ("dtype", "rule", "state", "error", "complaint"),
    [
        (torch.float32, stochastic(), torch.zeros(2, 1), ValueError, "target is float32"),
        (torch.float16, stochastic(), None, ValueError, r"rounding needs state.*\(2, 1\)"),
        (torch.float16, stochastic(seed=-1), torch.zeros(2, 1), ValueError, "rule.seed"),
        (torch.float16, stochastic(seed=0.5), torch.zeros(2, 1), TypeError, "rule.seed"),
        (torch.float16, Rule("sgd", 1, rounding="up"), None, ValueError, "rule.rounding"),
    ],
)
def test_bad_settings_are_refused(dtype, rule, state, error, complaint):
    with pytest.raises(error, match=complaint):
        apply_gradients_(
            torch.ones(2, 4, dtype=dtype), state, torch.arange(2), torch.ones(2, 4), rule
        )
