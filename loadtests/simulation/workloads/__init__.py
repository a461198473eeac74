"""What users do during a run. Each workload has its own tables, and its own model of them.

A workload is a coroutine that gets a process of its own. It goes on while `world.is_stormy`, then
checks its tables a last time, and raises `Violation` for whatever its model does not allow.
"""

from collections.abc import Callable, Coroutine

from loadtests.simulation.workloads import (
    changes,
    following,
    groups,
    names,
    overwrites,
    publishing,
    purges,
    raw_client,
    restores,
    tallies,
    training,
)
from loadtests.simulation.world import World

WORKLOADS: dict[str, Callable[[World], Coroutine[None, None, None]]] = {
    "tallies": tallies.run,
    "overwrites": overwrites.run,
    "restores": restores.run,
    "names": names.run,
    "raw_client": raw_client.run,
    "purges": purges.run,
    "groups": groups.run,
    "publishing": publishing.run,
    "changes": changes.run,
    "following": following.run,
    "training": training.run,
}
