"""A table as the documentation describes it: a dict, and a Python loop over every update.

It imports nothing from embedserve, so that the two can be compared.
"""

import hashlib
import math

import ml_dtypes
import mmh3
import numpy as np

TYPES = {
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "int32": np.int32,
}
GAMMA = 0x9E3779B97F4A7C15

_FOLDS = {
    "mul": lambda row, value: row * value,
    "mean": lambda row, value: row + value,
    "min": lambda row, value: np.where(value < row, value, row),
    "max": lambda row, value: np.where(value > row, value, row),
}


class ModelTable:
    """`initializer` has `mean` and `std`, or `low` and `high`, and a `seed` that may be None.

    `rows` is by key, spelled unsigned.
    """

    def __init__(self, dim, dtype="float32", initializer=None, name=""):
        self.dim = dim
        self.dtype = np.dtype(TYPES[dtype])
        self.rows = {}
        self._wide = np.int32 if dtype == "int32" else np.float32
        self._initializer = initializer
        self._name = name

    def add(self, keys, values, alpha=1):
        with np.errstate(all="ignore"):
            for key, updates in self._by_key(keys, values).items():
                row = self._row(key).astype(self._wide)
                for value in updates:
                    row = row + self._wide(alpha) * value
                self.rows[key] = row.astype(self.dtype)

    def set(self, keys, values):
        for key, updates in self._by_key(keys, np.asarray(values).astype(self.dtype)).items():
            self.rows[key] = updates[-1].astype(self.dtype)

    def delete(self, keys):
        for key in _unsigned(keys):
            self.rows.pop(key, None)

    def reduce(self, keys, values, how):
        with np.errstate(all="ignore"):
            for key, operands in self._by_key(keys, values).items():
                if key in self.rows:
                    operands.insert(0, self.rows[key].astype(self._wide))
                row = operands[0]
                for value in operands[1:]:
                    row = _FOLDS[how](row, value)
                if how == "mean":
                    row = row / np.float32(len(operands))
                self.rows[key] = row.astype(self.dtype)

    def add_elements(self, keys, columns, values, alpha=1):
        self._on_elements(keys, columns, values, lambda old, new: old + self._wide(alpha) * new)

    def set_elements(self, keys, columns, values):
        self._on_elements(keys, columns, np.asarray(values).astype(self.dtype), lambda _, new: new)

    def get(self, keys, missing="initial"):
        absent = self._row if missing == "initial" else lambda key: np.zeros(self.dim, self.dtype)
        rows = [self.rows[key] if key in self.rows else absent(key) for key in _unsigned(keys)]
        return np.array(rows, self.dtype).reshape(*np.shape(keys), self.dim)

    def project(self, keys, matrix, missing="initial"):
        """In float64: each backend sums in an order of its own, so compare with a tolerance."""
        rounded = np.asarray(matrix).astype(self.dtype)
        return self.get(keys, missing).astype(np.float64) @ rounded.astype(np.float64)

    def contains(self, keys):
        found = [key in self.rows for key in _unsigned(keys)]
        return np.array(found, bool).reshape(np.shape(keys))

    def count(self):
        return len(self.rows)

    def digest(self):
        total = sum(row_hash(key, row) for key, row in self.rows.items())
        return f"{total % 2**128:032x}"

    def _row(self, key):
        if key in self.rows:
            return self.rows[key]
        if self._initializer is None:
            return np.zeros(self.dim, self.dtype)
        return initial_row(self._initializer, key, self.dim, self._name).astype(self.dtype)

    def _by_key(self, keys, values):
        updates = {}
        rows = np.asarray(values).astype(self._wide).reshape(-1, self.dim)
        for key, row in zip(_unsigned(keys), rows, strict=True):
            updates.setdefault(key, []).append(row)
        return updates

    def _on_elements(self, keys, columns, values, fold):
        widened = {}
        values = np.asarray(values).astype(self._wide).reshape(-1)
        with np.errstate(all="ignore"):
            for key, column, value in zip(_unsigned(keys), np.ravel(columns), values, strict=True):
                if key not in widened:
                    widened[key] = self._row(key).astype(self._wide)
                widened[key][column] = fold(widened[key][column], value)
            self.rows |= {key: row.astype(self.dtype) for key, row in widened.items()}


def row_hash(key, row):
    return mmh3.hash128((key % 2**64).to_bytes(8, "little") + row.tobytes(), seed=0, signed=False)


def mix(state):
    """SplitMix64's next output."""
    z = (state + GAMMA) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def shard_of(key, shard_count):
    return (mix(key) >> 32) * shard_count >> 32


def uniform_draw(seed, key, column):
    state = mix(mix(seed) ^ key % 2**64)
    return ((mix(state + column * GAMMA) >> 32) + 0.5) / 2**32


def initial_row(initializer, key, dim, name=""):
    seed = initializer.seed
    if seed is None:
        seed = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")
    draws = [uniform_draw(seed, key, column) for column in range(dim)]
    if hasattr(initializer, "std"):
        row = [initializer.mean + initializer.std * _quantile(u) for u in draws]
    else:
        row = [initializer.low + (initializer.high - initializer.low) * u for u in draws]
    return np.array(row, np.float32)


# fmt: off
A = (-39.69683028665376, 220.9460984245205, -275.9285104469687, 138.357751867269,
     -30.66479806614716, 2.506628277459239)
B = (-54.47609879822406, 161.5858368580409, -155.6989798598866, 66.80131188771972,
     -13.28068155288572, 1.0)
C = (-0.007784894002430293, -0.3223964580411365, -2.400758277161838, -2.549732539343734,
     4.374664141464968, 2.938163982698783)
D = (0.007784695709041462, 0.3224671290700398, 2.445134137142996, 3.754408661907416, 1.0)
# fmt: on


def _quantile(u):
    p = min(u, 1 - u)
    if p >= 0.02425:
        q = u - 0.5
        return q * _polynomial(A, q * q) / _polynomial(B, q * q)
    fraction, exponent = math.frexp(p)
    s = (fraction - 1) / (fraction + 1)
    series = _polynomial([1 / odd for odd in range(31, 0, -2)], s * s)
    r = math.sqrt(-2 * (exponent * 0.6931471805599453 + 2 * s * series))
    z = _polynomial(C, r) / _polynomial(D, r)
    return z if u < 0.5 else -z


def _polynomial(coefficients, x):
    total = 0.0
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


def _unsigned(keys):
    return [int(key) % 2**64 for key in np.asarray(keys, object).reshape(-1)]
