"""top_k in plain Python, on small integers, whose scores are exact and often tie."""

import numpy as np


def small_rows(count, dim, seed=0):
    """Keys of both signs and in no order, and their rows."""
    random = np.random.default_rng(seed)
    keys = random.integers(-(2**63), 2**63, count)
    return keys, random.integers(-3, 4, (count, dim)).astype(np.float32)


def best(keys, rows, query, k, exclude=(), among=None):
    """The (key, score) pairs that a query must get."""
    scores = (rows.astype(float) @ query.astype(float)).tolist()
    wanted = set(keys.tolist() if among is None else among) - set(exclude)
    pairs = [pair for pair in zip(keys.tolist(), scores, strict=True) if pair[0] in wanted]
    return sorted(pairs, key=lambda pair: (-pair[1], pair[0]))[:k]


def pairs_of(keys, scores):
    return list(zip(keys.tolist(), scores.tolist(), strict=True))
