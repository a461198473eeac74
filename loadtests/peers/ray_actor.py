"""A plain Ray actor holding a torch tensor. Keys are its row numbers, so it needs no index."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from embedserve import tune_allocator
from embedserve.cluster.ray_session import private_ray
from embedserve.core.dtypes import Array, Keys
from embedserve.core.limits import MIB
from loadtests.peers.pipelining import finish_all

# A batch then travels inside its call, which is faster than through the object store.
_TUNING = {"RAY_max_direct_call_object_size": str(2 * MIB)}


class _Tensor:
    """Takes and gives NumPy arrays, which Ray passes with fewer copies than tensors."""

    def __init__(self, row_count: int, dim: int) -> None:
        tune_allocator()
        # NumPy asks for huge pages, and torch does not.
        self._rows = torch.from_numpy(np.zeros((row_count, dim), np.float32))

    def set(self, keys: Keys, rows: Array) -> None:
        self._rows.index_copy_(0, torch.from_numpy(keys), torch.from_numpy(rows))

    def add(self, keys: Keys, values: Array) -> None:
        self._rows.index_add_(0, torch.from_numpy(keys), torch.from_numpy(values))

    def get(self, keys: Keys) -> Array:
        return self._rows.index_select(0, torch.from_numpy(keys)).numpy()


class ActorRows:
    def __init__(self, actor: Any, wait: Callable[[Any], Any]) -> None:
        self._actor, self._wait = actor, wait

    def get(self, keys: Keys) -> Array:
        return self.send_get(keys)()

    def set(self, keys: Keys, rows: Array) -> None:
        self._wait(self._actor.set.remote(keys, rows))

    def send_get(self, keys: Keys) -> Callable[[], Array]:
        return partial(self._wait, self._actor.get.remote(keys))

    def add_all(self, batches: Iterable[Keys], values: Array, window: int) -> None:
        answers = (self._actor.add.remote(keys, values) for keys in batches)
        finish_all((partial(self._wait, answer) for answer in answers), window)


@contextmanager
def ray_actor(row_count: int, dim: int) -> Iterator[ActorRows]:
    with patch.dict(os.environ, _TUNING), private_ray(1, {}):
        import ray  # only now, since it reads the private environment when imported

        actor: Any = ray.remote(_Tensor)
        yield ActorRows(actor.options(num_cpus=1).remote(row_count, dim), ray.get)
