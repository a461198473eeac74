"""Pushes of every kind, with what NumPy makes of them. Nothing here imports embedserve."""

import numpy as np

DIM = 4
KEYS = np.array([*range(20), -1, 2**62 + 1, -(2**63)])


def pushes(model, random):
    """Yields a table's method and its arguments, and applies each to `model`, a ModelTable.

    Values are small integers and no row is multiplied twice, so sums are exact in any order.
    """

    def draw(*shape):
        return random.choice(KEYS, 12), random.integers(-3, 4, (12, *shape)).astype(model.dtype)

    def on_elements():
        keys, values = draw()
        return keys, random.integers(DIM, size=12), values

    is_float = model.dtype != np.int32
    for method, arguments in [
        ("set", draw(DIM)),
        ("add", (*draw(DIM), 2)),
        ("reduce", (*draw(DIM), "max")),
        ("reduce", (*draw(DIM), "min")),
        ("reduce", (KEYS[:6], draw(DIM)[1][:6], "mul")),
        ("add_elements", on_elements()),
        ("set_elements", on_elements()),
        ("delete", (draw()[0][:3],)),
        *[("reduce", (KEYS[-6:], draw(DIM)[1][:6], "mean"))] * is_float,
    ]:
        getattr(model, method)(*arguments)
        yield method, arguments
    if is_float:
        keys, rotation = KEYS[::3], np.roll(np.eye(DIM), 1, axis=1)
        model.set(keys, model.project(keys, rotation))
        yield "transform_in_place", (keys, rotation)


class Trained:
    """The rows of `KEYS` from zeros under `optimizer`, in float64, with its state."""

    def __init__(self, optimizer):
        self._optimizer, self._steps = optimizer, 0
        self.rows, self._moments, self._squares = np.zeros((3, len(KEYS), DIM))

    def step(self, gradients):
        """Every key has a gradient."""
        optimizer, kind = self._optimizer, type(self._optimizer).__name__
        self._steps += 1
        if kind == "SGD":
            direction = gradients
        elif kind == "Adam":
            first, second = optimizer.betas
            self._moments = first * self._moments + (1 - first) * gradients
            self._squares = second * self._squares + (1 - second) * gradients**2
            scale = np.sqrt(self._squares / (1 - second**self._steps)) + optimizer.eps
            direction = self._moments / (1 - first**self._steps) / scale
        else:
            squares = gradients**2
            self._squares += squares if kind == "Adagrad" else squares.mean(1, keepdims=True)
            direction = gradients / (np.sqrt(self._squares) + optimizer.eps)
        self.rows -= optimizer.lr * direction

    def check(self, rows):
        """Gradients must be positive, so that nothing cancels. A step rounds under 16 times."""
        np.testing.assert_allclose(rows, self.rows, rtol=16 * self._steps * 2**-24)
