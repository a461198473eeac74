"""The servers under test: a primary, and the followers that reads go to."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias

from embedserve import Activity, Client, InvalidArgument, NotFound, ResourceExhausted
from embedserve.client.rates import ProcessRates, process_rates

# Takes a follower's address, or None for the primary. It must be fit to send to another process.
Connect: TypeAlias = Callable[[str | None], Client]

# A follower whose copy of a table has not changed for this long is taken to have all it will get.
_PATIENCE_S = 30.0
_POLL_S = 0.2
_GIB = 2**30


class Servers:
    """`followers` is by address."""

    def __init__(self, primary: Client, followers: Mapping[str, Client]) -> None:
        self.primary, self.followers = primary, followers
        for address, follower in followers.items():
            if follower.status().role != "follower":
                raise InvalidArgument(f"the server at {address} is not a follower")
        # With live tables alone, the first follower may stand in for the primary.
        has_primary = not followers or primary.status().role != "follower"
        everyone = ({"": primary, **followers} if has_primary else followers).items()
        self._monitored = {name: c for name, c in everyone if "monitoring" in c.capabilities()}

    def activities(self) -> dict[str, Activity]:
        """By a follower's address, or "". A server that is too old to tell is left out."""
        return {address: client.activity() for address, client in self._monitored.items()}

    def rates_since(self, before: Mapping[str, Activity]) -> list[ProcessRates]:
        return [
            replace(process, name=f"{address} {process.name}".lstrip())
            for address, activity in self.activities().items()
            for process in process_rates(before[address], activity)
        ]

    def lags_s(self) -> dict[str, float | None]:
        return {address: each.status().lag_s for address, each in self.followers.items()}

    def check_room(self, needed_bytes: int) -> None:
        """Refuse at once what would be refused after minutes of filling."""
        for address, activity in self.activities().items():
            free_bytes = sum(p.memory_limit_bytes - p.size_bytes for p in activity.processes)
            if needed_bytes > max(0, free_bytes):
                raise ResourceExhausted(
                    f"the scratch tables need {needed_bytes / _GIB:,.2f} GiB, and "
                    f"{address or 'the server'} has room for {max(0, free_bytes) / _GIB:,.2f}; "
                    "give them fewer rows, with --max-rows or --keys"
                )

    def await_copies(self, tables: Sequence[str]) -> list[str]:
        """Wait until each follower has the primary's rows. Returns how any of them differs."""
        for name in tables if self.followers else ():
            digest = self.primary.table(name).digest()
            for address, follower in self.followers.items():
                if (reached := _await_digest(follower, name, digest)) != digest:
                    what = "other rows in" if reached else "no copy of"
                    return [f"the follower at {address} has {what} the table {name!r}"]
        return []


def _await_digest(follower: Client, table: str, wanted: str) -> str | None:
    """The last digest that it had, or None if it has no such table."""
    digest, changed_at = None, time.monotonic()
    while time.monotonic() - changed_at < _PATIENCE_S:
        earlier = digest
        with suppress(NotFound):
            digest = follower.table(table).digest()
        if digest == wanted:
            break
        if digest != earlier:
            changed_at = time.monotonic()
        time.sleep(_POLL_S)
    return digest
