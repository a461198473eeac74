"""Any sequence of operations leaves a table with the model's bytes."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from embedserve.core.dtypes import DTYPES, FLOATS
from embedserve.core.initializers import Normal, Uniform
from embedserve.core.reads import Read
from embedserve.engine.changes import Commit, Install
from embedserve.engine.index import key_index, slots
from embedserve.engine.table.digest import digest_rows
from tests.engine.helpers import (
    by_key,
    defined,
    drain,
    read,
    rows_of,
    rows_of_model,
    store_with,
    update,
)
from tests.support.model import ModelTable

KEYS = [0, 1, -1, 2**63 - 1, -(2**63), 2**32, *range(2, 120)]
batches = st.lists(st.sampled_from(KEYS[:9]), max_size=12) | st.lists(
    st.sampled_from(KEYS), min_size=20, max_size=60
)
seeds = st.integers(0, 2**16)


class TableMachine(RuleBasedStateMachine):
    """Fast mode is held to the same bytes, since the CPU kernels always fold in batch order."""

    def __init__(self, dtype, deterministic):
        super().__init__()
        self.dtype, self.deterministic = dtype, deterministic
        self.is_float = dtype != "int32"
        self.matrices, self.cursors = {}, []

    @initialize(
        dim=st.sampled_from([1, 3, 16, 37]),
        initializer=st.sampled_from([None, Normal(std=0.5), Uniform(-1, 1, seed=3)]),
    )
    def create(self, dim, initializer):
        initializer = initializer if self.is_float else None
        settings = {"initializer": initializer, "deterministic": self.deterministic}
        self.store = store_with(defined("items", dim, self.dtype, **settings))
        self.model = ModelTable(dim, self.dtype, initializer, "items")
        self.table, self.dim = self.store.tables[1], dim

    def values(self, seed, *shape):
        rng = np.random.default_rng(seed)
        if not self.is_float:
            return rng.integers(-(2**31), 2**31, shape)
        values = rng.uniform(-1.5, 1.5, shape) * rng.choice([1, 1, 1, 1e-6, 0], shape)
        return values.astype(np.float32).astype(FLOATS[seed % 3])

    def alpha(self, seed):
        return [1, -3, 0.1 if self.is_float else 2**31 - 1][seed // 3 % 3]

    def push(self, *arguments, **options):
        commit = Commit(0, [update(self.table.definition, *arguments, **options)])
        self.store.reserve(commit)
        self.store.apply(commit)

    @rule(keys=batches, seed=seeds)
    def add(self, keys, seed):
        values = self.values(seed, len(keys), self.dim)
        self.push("add", keys, values, alpha=self.alpha(seed))
        self.model.add(keys, values, self.alpha(seed))

    @rule(keys=batches, seed=seeds)
    def set(self, keys, seed):
        values = self.values(seed, len(keys), self.dim)
        self.push("set", keys, values)
        self.model.set(keys, values)

    @rule(keys=batches, seed=seeds, how=st.sampled_from(["mul", "min", "max", "mean"]))
    def reduce(self, keys, seed, how):
        if self.is_float or how != "mean":
            values = self.values(seed, len(keys), self.dim)
            self.push(how, keys, values)
            self.model.reduce(keys, values, how)

    @rule(keys=batches, seed=seeds, adding=st.booleans())
    def change_elements(self, keys, seed, adding):
        columns = np.random.default_rng(seed).integers(0, self.dim, len(keys))
        values = self.values(seed, len(keys))
        operation, options = ("set_elements", {})
        if adding:
            operation, options = ("add_elements", {"alpha": self.alpha(seed)})
        self.push(operation, keys, values, columns=columns, **options)
        getattr(self.model, operation)(keys, columns, values, **options)

    @rule(keys=batches)
    def delete(self, keys):
        self.push("delete", keys)
        self.model.delete(keys)

    @precondition(lambda self: self.is_float)
    @rule(keys=batches, seed=seeds)
    def transform(self, keys, seed):
        matrix = self.values(seed, self.dim, self.dim).astype(np.float32) / self.dim
        self.push("transform", keys, matrix)
        rows = read(self.table, keys)
        self.assert_near(rows, keys, matrix)
        self.model.set(keys, rows)

    @precondition(lambda self: self.is_float)
    @rule(name=st.sampled_from("ab"), width=st.sampled_from([1, 5, 17]), seed=seeds)
    def set_projection(self, name, width, seed):
        matrix = self.values(seed, self.dim, width).astype(np.float32).astype(DTYPES[self.dtype])
        catalog = self.store.catalog.set_projection(self.table.definition, name, width)
        install = Install(catalog, {(1, name): matrix})
        self.store.reserve(install)
        self.add(KEYS[seed % 100 :][:9], seed)  # a push may come while it is being built
        self.store.apply(install)
        self.matrices[name] = matrix

    @precondition(lambda self: self.matrices)
    @rule()
    def drop_projection(self):
        name, _ = self.matrices.popitem()
        self.store.apply(
            Install(self.store.catalog.drop_projection(self.table.definition, name), {})
        )

    @rule()
    def begin_cut(self):
        self.cursors.append((self.table.cursor(), [], rows_of_model(self.model)))

    @precondition(lambda self: self.cursors)
    @rule()
    def advance_cuts(self):
        for cursor, chunks, _ in self.cursors:
            chunks += cursor.advance()

    @rule(keys=batches, missing=st.sampled_from(["initial", "zeros"]))
    def get(self, keys, missing):
        lookup = Read(self.table.definition, np.array(keys, np.int64), missing, with_found=True)
        result = self.table.read(lookup)
        assert result.rows.tobytes() == self.model.get(keys, missing).tobytes()
        assert (result.found == self.model.contains(keys)).all()
        for name, matrix in self.matrices.items():
            rows = read(self.table, keys, missing=missing, projection=name)
            self.assert_near(rows, keys, matrix, missing)

    @invariant()
    def agrees_with_the_model(self):
        self.store.check_integrity()
        assert rows_of(self.table) == rows_of_model(self.model)
        assert len(self.table) == self.model.count()
        for name, matrix in self.matrices.items():
            keys = [key for key in KEYS if key % 2**64 in self.model.rows]
            self.assert_near(read(self.table, keys, projection=name), keys, matrix)

    def teardown(self):
        for cursor, chunks, expected in self.cursors:
            assert by_key(chunks + drain(cursor)) == expected
        if hasattr(self, "table"):
            shares = [digest_rows(c.keys, c.arrays["rows"]) for c in drain(self.table.cursor())]
            assert f"{sum(shares) % 2**128:032x}" == self.model.digest()

    def assert_near(self, rows, keys, matrix, missing="initial"):
        """Within one rounding to the table's type, and what summing in float32 can cost."""
        exact = self.model.project(keys, matrix, missing)
        operands = np.abs(self.model.get(keys, missing).astype(float)) @ np.abs(
            matrix.astype(float)
        )
        rounding = {"float32": 2**-23, "float16": 2**-10, "bfloat16": 2**-7}[self.dtype]
        allowed = rounding * np.abs(exact) + 2**-18 * operands + 2**-24
        assert (np.abs(rows.astype(float) - exact) <= allowed).all()


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_table_follows_the_model(dtype, deterministic):
    # Small steps keep the index in mid-growth, and a cursor in mid-sweep, for several operations.
    with (
        patch.multiple(key_index, _MOVED_AT_LEAST=1),
        patch.multiple(slots, CHUNK_BYTES=1000),
    ):
        run_state_machine_as_test(
            lambda: TableMachine(dtype, deterministic),
            settings=settings(
                max_examples=15,
                stateful_step_count=30,
                deadline=None,
                derandomize=True,
                suppress_health_check=list(HealthCheck),
            ),
        )
