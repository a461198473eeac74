"""What this process takes of its machine."""

import mmap
import secrets
import time
from pathlib import Path
from typing import Any

from embedserve.core.activity import ProcessActivity
from embedserve.server.metrics.families import Families

_RUN, _STARTED_S = secrets.token_hex(8), time.monotonic()


def resident_bytes() -> int:
    """0 on a system that has no /proc."""
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


def add_process(families: Families) -> None:
    text = "Processor time of all its threads."
    families.counters("process_cpu_seconds", text, [], {(): time.process_time()})
    families.gauge("process_resident_memory_bytes", "Its memory in RAM.", resident_bytes())


def process_activity(name: str, **others: Any) -> ProcessActivity:
    uptime_s, cpu_s = time.monotonic() - _STARTED_S, time.process_time()
    return ProcessActivity(name, _RUN, uptime_s, cpu_s, resident_bytes=resident_bytes(), **others)
