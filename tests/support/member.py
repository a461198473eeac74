"""One member of a writer group, as a program: ADDRESS TABLE RANK START_STEP END_STEP.

It prints each step up to which it has flushed. Short of the last step, it hangs without leaving.
"""

import random
import signal
import sys
import time

import numpy as np

from embedserve import Client

WORLD_SIZE, STEPS, KEYS, DIM = 4, 48, 64, 4
FLUSH_PERIOD = 8


def batch(rank, step):
    """Sizes from 1e-4 to 1e4, so that a float32 sum tells the order. Some batches are empty."""
    chance = np.random.default_rng([rank, step])
    keys = chance.integers(KEYS, size=chance.choice([0, 1, 100, 100]))
    values = chance.standard_normal((len(keys), DIM)) * 10 ** chance.uniform(-4, 4, (len(keys), 1))
    return keys, values.astype(np.float32)


def main(address, name, rank, start_step, end_step):
    with Client(address, timeout_s=240, direct=rank % 2 == 0) as client:
        table = client.table(name)
        with table.writer(
            group="job", rank=rank, world_size=WORLD_SIZE, start_step=start_step
        ) as w:
            delays = random.Random(f"{name} {rank}")
            for step in range(start_step, end_step):
                time.sleep(delays.choice([0, 0, 0.002, 0.02]))
                w.add(*batch(rank, step))
                if w.step % FLUSH_PERIOD == 0:
                    w.flush()
                    print(w.step, flush=True)
            if end_step < STEPS:
                signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
