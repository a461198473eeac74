"""Shares out a process's open files, so that connections cannot take those that its data needs."""

import logging
import resource

# For the log, checkpoints, Ray and the metrics port.
_RESERVED = 256
_PORTS = 2  # a shard's; the gateway has one, and its own connections to the shards
_USUAL_LIMIT = 65_536
_log = logging.getLogger(__name__)


def connections_per_port() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(1, (soft - _RESERVED) // _PORTS)


def raise_open_file_limit(max_streams: int) -> None:
    """Raise the soft limit, and warn if a port still has no connection for each stream."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _RESERVED + _PORTS * max_streams
    limit = max(soft, min(hard, max(needed, _USUAL_LIMIT)))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    if limit < needed:
        _log.warning(
            "the limit of %d open files leaves a port %d connections, fewer than max_streams; "
            "raise it to %d (ulimit -n, or LimitNOFILE=)",
            limit,
            connections_per_port(),
            needed,
        )
