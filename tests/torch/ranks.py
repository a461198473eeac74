"""A model and its batches, and what each rank runs under torchrun."""

import sys

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from embedserve import Client
from embedserve.torch import Embedding, EmbeddingBag, Job
from tests.torch.twins import DIM, ROWS

STEPS, RATE = 6, 0.1


class Model(torch.nn.Module):
    def __init__(self, users, histories):
        super().__init__()
        torch.manual_seed(1)
        self.users, self.histories, self.top = users, histories, torch.nn.Linear(DIM, 1)

    def forward(self, user, friend, history):
        features = self.users(user) * self.users(friend)
        if history is not None:
            features = features + self.histories(history)
        return self.top(features).sin().mean()


def batch(step, half, rank):
    """In odd steps, rank 1 leaves one table alone."""
    random = torch.Generator().manual_seed(4 * step + 2 * half + rank)
    drawn = torch.randint(ROWS, (8, 5), generator=random)
    return drawn[:, 0], drawn[:, 1], None if rank and step % 2 else drawn[:, 2:]


def train(client, users, histories):
    with Job("job") as job:
        users, histories = client.table(users), client.table(histories)
        model = DistributedDataParallel(Model(Embedding(users, job), EmbeddingBag(histories, job)))
        optimizer = torch.optim.SGD(model.parameters(), RATE)
        for step in range(STEPS):
            optimizer.zero_grad()
            with model.no_sync(), job.accumulate():
                model(*batch(step, 0, job.rank)).backward()
            model(*batch(step, 1, job.rank)).backward()
            optimizer.step()


if __name__ == "__main__":
    address, *names = sys.argv[1:]
    distributed.init_process_group("gloo")
    with Client(address, timeout_s=60) as client:
        train(client, *names[:2])
        train(client, *names[2:])
    distributed.destroy_process_group()
