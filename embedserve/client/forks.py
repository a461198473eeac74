"""Keeps a forked child away from the gRPC state that it inherited.

gRPC's threads do not survive a fork. A child that opens even a new connection then aborts or hangs
now and then, also if the parent had closed its own.
"""

import gc
import os

from embedserve.core.errors import FailedPrecondition

_connected_pid: int | None = None


def note_connection() -> None:
    """Call before connecting."""
    global _connected_pid
    # Or gRPC restarts its threads in every child, and they crash some that never make a call.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    _connected_pid = os.getpid()


def forked_after_connecting() -> bool:
    return _connected_pid is not None and _connected_pid != os.getpid()


def check_not_forked() -> None:
    if forked_after_connecting():
        raise FailedPrecondition(
            "this process was forked after its parent had connected to a server, and gRPC does "
            "not survive that: start it with the spawn method, or fork before any client's "
            "first call"
        )


def _keep_inherited_garbage() -> None:
    """Freeing a gRPC object takes locks that the parent's threads may have held at the fork."""
    if _connected_pid is not None:
        gc.freeze()


os.register_at_fork(after_in_child=_keep_inherited_garbage)
