"""What each rank runs under torchrun: it goes on from its checkpoint, if it has one."""

import os
import signal
import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from embedserve import Adam, Client
from embedserve.torch import Job, convert
from tests.torch.ranks import Model, batch
from tests.torch.twins import DIM, RATE, ROWS

STEPS, SAVED_EVERY = 12, 4


def train(client, prefix, path, killed_in=None):
    with Job(prefix) as job:
        torch.manual_seed(job.rank)  # rank 0's weights count
        local = Model(nn.Embedding(ROWS, DIM), nn.EmbeddingBag(ROWS, DIM))
        options = {"optimizer": Adam(RATE), "prefix": prefix, "deterministic": True}
        model = DistributedDataParallel(convert(local, client, job, **options))
        sparse, dense = job.optimizer(), torch.optim.Adam(model.parameters(), RATE)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(sparse, STEPS)
        parts = {"model": model, "dense": dense, "rates": sparse, "schedule": schedule}
        if path.exists():
            saved = torch.load(path)
            job.resume(saved["sparse"])
            for name, part in parts.items():
                part.load_state_dict(saved[name])
        print(f"{prefix} begins at step {job.next_step}", flush=True)
        for step in range(job.next_step, STEPS):
            model(*batch(step, 0, job.rank)).backward()
            if (step, job.rank) == (killed_in, 1):  # while the shards hold rank 0's share
                os.kill(os.getpid(), signal.SIGKILL)
            nn.utils.clip_grad_norm_(job.parameters(), 0.1)
            for optimizer in (sparse, dense):
                optimizer.step()
                optimizer.zero_grad()
            schedule.step()
            if job.next_step % SAVED_EVERY == 0 and job.rank == 0:
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save(states | {"sparse": job.checkpoint(prefix, keep=2)}, path)


if __name__ == "__main__":
    address, prefix, folder, attempt = sys.argv[1:]
    distributed.init_process_group("gloo")
    with Client(address, timeout_s=60) as client:
        if attempt == "first":
            train(client, f"{prefix}whole.", Path(folder, "whole.pt"))
        killed_in = 7 if attempt == "first" else None
        train(client, f"{prefix}killed.", Path(folder, "killed.pt"), killed_in)
    distributed.destroy_process_group()
