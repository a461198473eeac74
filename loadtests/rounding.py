"""What half-precision rows cost a recommender's accuracy, with each rounding.

python -m loadtests.rounding RATINGS_FILE

The model and its settings are those of examples/movielens.py. docs/tutorial.md says where to get
MovieLens-100K.
"""

import argparse
import runpy
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np

import embedserve
from embedserve import SGD, Client, Normal, Table
from embedserve.core.dtypes import Array
from loadtests.report import Report

_READER = Path(__file__).parents[1] / "examples" / "ratings.py"
_FACTORS, _LR, _L2, _BATCH = 64, 0.01, 0.1, 1000
_VARIANTS: dict[str, dict[str, Any]] = {
    "float32": {},
    "bfloat16 stochastic": {"dtype": "bfloat16", "rounding": "stochastic"},
    "bfloat16 nearest": {"dtype": "bfloat16", "rounding": "nearest"},
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings_file", type=Path)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--seeds", type=int, default=3, help="each is another 80/20 split")
    options = parser.parse_args()
    ratings = runpy.run_path(str(_READER))["read_ratings"](options.ratings_file)
    report = Report("rounding", ratings=len(ratings), epochs=options.epochs)
    runs = [
        {name: _rmse(ratings, seed, options.epochs, each) for name, each in _VARIANTS.items()}
        for seed in range(options.seeds)
    ]
    means = {name: statistics.mean(run[name] for run in runs) for name in _VARIANTS}
    labelled = [*enumerate(runs), ("mean", means)]
    rows = [{"seed": seed} | {k: f"{v:.4f}" for k, v in run.items()} for seed, run in labelled]
    report.table("test RMSE", rows)
    worst = max(abs(run["bfloat16 stochastic"] - run["float32"]) for run in runs)
    report.at_most("stochastic bfloat16's distance from float32, at its worst", worst, 0.005)
    return report.finish()


def _rmse(ratings: Array, seed: int, epochs: int, settings: dict[str, Any]) -> float:
    random = np.random.default_rng(seed)
    test, training = np.split(random.permutation(ratings), [len(ratings) // 5])
    mean = float(training["stars"].mean())
    with embedserve.open(deterministic=True) as client:
        users, films = (_create(client, name, settings) for name in ("users", "films"))
        for _ in range(epochs):
            shuffled = training[random.permutation(len(training))]
            for start in range(0, len(shuffled), _BATCH):
                batch = shuffled[start : start + _BATCH]
                errors, user, film = _errors(users, films, mean, batch)
                users.apply_gradients(batch["user"], _gradients(errors, user, film))
                films.apply_gradients(batch["film"], _gradients(errors, film, user))
        return float(np.sqrt(np.square(_errors(users, films, mean, test)[0]).mean()))


def _create(client: Client, name: str, settings: dict[str, Any]) -> Table:
    """A row is the factors, then a bias."""
    start = Normal(std=0.1)
    return client.create_table(
        name, _FACTORS + 1, initializer=start, optimizer=SGD(_LR), **settings
    )


def _errors(users: Table, films: Table, mean: float, batch: Array) -> tuple[Array, Array, Array]:
    """Of each rating's prediction, and the rows that made it."""
    user = users.get(batch["user"]).astype(np.float32)
    film = films.get(batch["film"]).astype(np.float32)
    predicted = mean + user[:, -1] + film[:, -1] + (user * film)[:, :-1].sum(1)
    return predicted - batch["stars"], user, film


def _gradients(errors: Array, own: Array, other: Array) -> Array:
    gradients: Array = errors[:, None] * other
    gradients[:, -1] = errors
    gradients += _L2 * own
    return gradients


if __name__ == "__main__":
    sys.exit(main())
