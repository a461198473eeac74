"""How much memory this process may use."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def machine_memory_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or less if a container or a systemd unit limits this process."""
    texts = [path.read_text().strip() for path in _limit_files(root) if path.exists()]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(text) for text in texts if text.isdecimal())])


def _limit_files(root: Path) -> Iterator[Path]:
    """The limits of this process's cgroup and of all above it, in cgroups v2 and v1."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        own = PurePosixPath(group.lstrip("/"))
        yield from (mount / each / name for each in (own, *own.parents))
