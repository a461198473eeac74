"""Converts a TorchRec model, trains it, publishes its tables, and ranks with them.

Give a server's address, or none to run in this process. The clicks are made up: each user likes
the films whose number ends in the same digit as theirs.
"""

import sys

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

import embedserve
from embedserve.torch import Job, convert

USERS, FILMS, DIM, BATCH, STEPS = 200, 100, 16, 256, 150


class TwoTowers(torch.nn.Module):
    """Plain TorchRec: a click is as likely as the product of the user's and the film's row says."""

    def __init__(self) -> None:
        super().__init__()
        configs = [EmbeddingBagConfig(USERS, DIM, "users"), EmbeddingBagConfig(FILMS, DIM, "films")]
        self.towers = EmbeddingBagCollection(configs)

    def forward(self, features: KeyedJaggedTensor) -> torch.Tensor:
        rows = self.towers(features)
        return torch.linalg.vecdot(rows["users"], rows["films"])  # type: ignore[no-any-return]


def clicks() -> tuple[KeyedJaggedTensor, torch.Tensor]:
    users, films = torch.randint(USERS, (BATCH,)), torch.randint(FILMS, (BATCH,))
    films[::2] += users[::2] % 10 - films[::2] % 10  # so that half of the batch is liked
    keys, lengths = torch.cat([users, films]), torch.ones(2 * BATCH, dtype=torch.int32)
    features = KeyedJaggedTensor(["users", "films"], keys, lengths=lengths)
    return features, (users % 10 == films % 10).float()


def train(client: embedserve.Client) -> None:
    with Job() as job:
        optimizer = embedserve.RowwiseAdagrad(lr=0.5)
        model = convert(TwoTowers(), client, job, optimizer=optimizer, prefix="staged.")
        sparse = job.optimizer()
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(sparse, STEPS)
        for _ in range(STEPS):
            features, labels = clicks()
            loss = torch.nn.functional.binary_cross_entropy_with_logits(model(features), labels)
            loss.backward()  # type: ignore[no-untyped-call]
            torch.nn.utils.clip_grad_norm_(job.parameters(), 1.0)
            sparse.step()
            sparse.zero_grad()
            schedule.step()
    print(f"last loss: {loss.item():.3f}")


def main() -> None:
    torch.manual_seed(0)
    with embedserve.Client(sys.argv[1]) if len(sys.argv) > 1 else embedserve.open() as client:
        train(client)
        staged = {name: f"staged.towers.{name}" for name in ("users", "films")}
        print("published version", client.publish("two-towers", staged))

        # A ranker needs neither the model nor torch.
        best, _ = client.table("films").top_k(client.table("users").get(7), k=5)
        print("top 5 for user 7:", *best)


if __name__ == "__main__":
    main()
