"""Keeps a forked child away from the gRPC state that it inherited.

gRPC's threads do not survive a fork. A child that opens even a new connection then aborts or hangs
now and then, also if the parent had closed its own.
"""

import gc
import os

from embedserve.core.errors import FailedPrecondition

_has_connected = False
_is_forked = False  # from a process that had connected


def note_connection() -> None:
    """Call before connecting."""
    global _has_connected
    # Or gRPC restarts its threads in every child, and they crash some that never make a call.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    _has_connected = True


def forked_after_connecting() -> bool:
    return _is_forked


def check_not_forked() -> None:
    if _is_forked:
        raise FailedPrecondition(
            "this process was forked after its parent had used a client, whose threads do not "
            "survive that: start it with the spawn method, or fork before any client's first call"
        )


def _in_child() -> None:
    global _is_forked
    if _has_connected:
        _is_forked = True
        # Freeing a gRPC object takes locks that the parent's threads may have held at the fork.
        gc.freeze()


os.register_at_fork(after_in_child=_in_child)
