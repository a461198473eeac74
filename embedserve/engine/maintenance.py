"""The two threads that evict rows and take checkpoints while an engine serves."""

import logging
import threading
from collections.abc import Callable

from embedserve.core.errors import Error
from embedserve.engine.shard import ShardEngine

_SWEEP_PERIOD_S = 0.1
_CHECKPOINT_POLL_S = 0.2
_AFTER_FAILURE_S = 2.0
_log = logging.getLogger(__name__)


class Maintenance:
    """Runs from when it is made until `stop`."""

    def __init__(self, engine: ShardEngine) -> None:
        self._stopped = threading.Event()
        for job in (
            ("sweep", engine.sweep, _SWEEP_PERIOD_S),
            ("checkpoint", engine.checkpoint_if_due, _CHECKPOINT_POLL_S),
        ):
            name = f"embedserve-{job[0]}"
            threading.Thread(target=self._repeat, args=job, name=name, daemon=True).start()

    def stop(self) -> None:
        """Begin no further job. Closing the engine ends one that is under way."""
        self._stopped.set()

    def _repeat(self, name: str, job: Callable[[], None], period_s: float) -> None:
        while not self._stopped.wait(period_s):
            try:
                job()
            except Exception as fault:
                if not self._stopped.is_set():
                    _log.warning(
                        "a %s failed: %s", name, fault, exc_info=not isinstance(fault, Error)
                    )
                    self._stopped.wait(_AFTER_FAILURE_S)
