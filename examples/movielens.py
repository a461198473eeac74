"""Two processes train a recommender through embedserve while a third serves from it.

The MovieLens ratings are collected and published by GroupLens Research, University of Minnesota.
docs/tutorial.md walks through this file.
"""

import argparse
import multiprocessing
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from ratings import Ratings, read_ratings

from embedserve import SGD, Client, Error, Normal, Table
from embedserve.cluster.local import LocalServer
from embedserve.torch import Embedding, Job

FACTORS = 64  # a row is these, then a bias
LEARNING_RATE = 0.01
L2 = 0.1
BATCH = 1000  # over all workers
WORKERS = 2
TIMEOUT_S = 120


class Model(torch.nn.Module):
    """Predicts the mean rating, plus two biases, plus the product of user's and film's factors."""

    def __init__(self, users: Table, films: Table, mean: float, job: Job | None = None) -> None:
        super().__init__()
        self.users, self.films, self.mean = Embedding(users, job), Embedding(films, job), mean

    def forward(self, ratings: Ratings) -> tuple[torch.Tensor, torch.Tensor]:
        """Each rating's error, and the squared size of the rows that made it."""
        user = self.users(torch.tensor(ratings["user"].copy()))
        film = self.films(torch.tensor(ratings["film"].copy()))
        predicted = self.mean + user[:, -1] + film[:, -1] + (user * film)[:, :-1].sum(1)
        return predicted - torch.tensor(ratings["stars"].copy()), (user**2 + film**2).sum(1)


def train(rank: int, options: argparse.Namespace, ratings: Ratings) -> None:
    """One worker: it takes its share of every batch."""
    torch.set_num_threads(1)
    random = np.random.default_rng(options.seed + 1)
    with (
        Client(options.address, timeout_s=TIMEOUT_S) as client,
        Job("training", rank=rank, world_size=WORKERS, scale=1) as job,
    ):
        users, films = (client.table(f"{options.name}-{kind}") for kind in ("users", "films"))
        model = Model(users, films, float(ratings["stars"].mean()), job)
        for _ in range(options.epochs):
            shuffled = ratings[random.permutation(len(ratings))]
            for start in range(0, len(shuffled), BATCH):
                errors, sizes = model(shuffled[start : start + BATCH][rank::WORKERS])
                loss = (errors**2 + L2 * sizes).sum() / 2
                loss.backward()  # pushes the gradients; the server takes the step


def recommend(users: Table, films: Table, user: int, ratings: Ratings) -> list[int]:
    """The ten best films that the user has not rated. The shards do the scoring."""
    taste = users.get(user)
    taste[-1] = 1  # counts the film's bias in
    seen = ratings["film"][ratings["user"] == user]
    best, _ = films.top_k(taste, k=10, exclude=seen)
    return list(best.tolist())


def run(client: Client, options: argparse.Namespace, training: Ratings, test: Ratings) -> None:
    users, films = (
        client.create_table(
            f"{options.name}-{kind}",
            dim=FACTORS + 1,
            initializer=Normal(std=0.1, seed=seed),
            optimizer=SGD(LEARNING_RATE),
            deterministic=not options.fast,
        )
        for seed, kind in enumerate(("users", "films"))
    )
    user = int(training["user"].min())
    # Spawned, not forked: this process has connections open.
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool:
        busy = {pool.submit(train, rank, options, training) for rank in range(WORKERS)}
        while busy:
            done, busy = wait(busy, options.interval, FIRST_EXCEPTION)
            for worker in done:
                worker.result()
            if best := recommend(users, films, user, training):
                print(f"top 10 for user {user}:", *best, flush=True)

    errors, _ = Model(users, films, float(training["stars"].mean())).eval()(test)
    print(f"test RMSE: {errors.square().mean().sqrt():.4f}")
    print(f"digests: {users.digest()} {films.digest()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings_file", type=Path, help="u.data, ratings.dat or ratings.csv")
    parser.add_argument("--address", help="a running server; by default, one is started")
    parser.add_argument("--shards", default="2", help="of the server that is started")
    parser.add_argument("--name", default="movielens", help="how the two new tables' names begin")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0, help="of the split and the batches")
    parser.add_argument("--fast", action="store_true", help="instead of deterministic mode")
    parser.add_argument("--interval", type=float, default=3, help="seconds between top tens")
    options = parser.parse_args()
    try:
        ratings = read_ratings(options.ratings_file)
        shuffled = np.random.default_rng(options.seed).permutation(ratings)
        test, training = np.split(shuffled, [len(shuffled) // 5])
        if not len(test):
            raise ValueError(f"{options.ratings_file} has too few ratings to hold a fifth back")
        print(f"{len(training):,} ratings to train on, {len(test):,} to test", flush=True)
        with ExitStack() as stack:
            if options.address is None:
                server = LocalServer("--in-memory", "--shards", options.shards)
                options.address = stack.enter_context(server).address
            client = Client(options.address, timeout_s=TIMEOUT_S, wait_for_server=False)
            run(stack.enter_context(client), options, training, test)
    except (Error, OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
