"""Whatever is pushed, the server holds the bytes that the model does."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embedserve import Normal
from tests.support.checks import DTYPES, FLOATS, assert_same_bits
from tests.support.model import TYPES, ModelTable

KEYS = [0, 1, 2, 3, -1, 2**63 - 1, -(2**63), 1 << 32]
OPERATIONS = ["add", "set", "delete", "mul", "min", "max", "mean", "add_elements", "set_elements"]
batches = st.tuples(
    st.sampled_from(OPERATIONS),
    st.lists(st.sampled_from(KEYS), max_size=12),
    st.sampled_from(FLOATS),
    st.integers(0, 2**32),
)


def push(target, dtype, operation, keys, travels_as, seed, exact):
    rng = np.random.default_rng(seed)
    shape = (len(keys),) if operation.endswith("elements") else (len(keys), target.dim)
    if dtype == "int32":
        values, alpha = rng.integers(-(2**31), 2**31, shape), -3
    elif exact:  # sums that every order gives alike
        values, alpha = rng.integers(-2, 3, shape).astype(TYPES[travels_as]), -2
    else:
        values, alpha = rng.normal(size=shape).astype(TYPES[travels_as]), -0.3
    columns = rng.integers(0, target.dim, len(keys))
    match operation:
        case "add":
            target.add(keys, values, alpha)
        case "set":
            target.set(keys, values)
        case "delete":
            target.delete(keys)
        case "add_elements":
            target.add_elements(keys, columns, values, alpha)
        case "set_elements":
            target.set_elements(keys, columns, values)
        case "mean" | "mul" if exact:
            pass
        case "mean" if dtype == "int32":
            pass
        case _:
            target.reduce(keys, values, operation)


@pytest.mark.parametrize("deterministic", [False, True], ids=["fast", "deterministic"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_pushes_match_the_model_bit_for_bit(new_table, dtype, deterministic):
    initializer = Normal(seed=1) if deterministic and dtype != "int32" else None
    table = new_table(5, dtype, initializer=initializer, deterministic=deterministic)

    @settings(max_examples=12)
    @given(st.lists(batches, min_size=1, max_size=6))
    def check(script):
        model = ModelTable(5, dtype, initializer)
        table.delete(KEYS)
        for batch in script:
            for target in (table, model):
                push(target, dtype, *batch, exact=not deterministic)
        assert_same_bits(table.get(KEYS), model.get(KEYS))
        assert table.digest() == model.digest()

    check()
