"""How workloads call the server: with short timeouts, sudden cancellations, or persistence."""

import asyncio
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, TypeVar, cast

from embedserve import AsyncClient
from embedserve.core import errors
from embedserve.wire.addresses import Address
from loadtests.simulation.machine.scheduler import Killed, Violation
from loadtests.simulation.machine.sockets import LONGEST_DELAY_S
from loadtests.simulation.world import GATEWAY, TRUE_TIME_S, World

T = TypeVar("T")

_CANCELLED_SHARE = 0.06
_PATIENCE_S = 30.0


class Cancelled(Exception):
    """The caller has cancelled its call."""


# What faults excuse. Any other error is a violation, unless a workload expects it.
PASSING = (
    Cancelled,
    errors.Unavailable,
    errors.DeadlineExceeded,
    errors.ResourceExhausted,
    errors.Incomplete,
    errors.StaleTable,
    errors.OutOfOrder,
)


def connect(world: World, address: Address = GATEWAY, **options: Any) -> AsyncClient:
    """A client for the current process, whose clock may be wrong from the start."""
    if "skew_clock" in world.plan.faults and world.is_stormy and world.chance(0.3):
        world.count_fault("skew_clock: 8 h ahead from the start")
        world.scheduler.current.clock.set(TRUE_TIME_S + 8 * 3_600)
    return AsyncClient(str(address), direct=world.chance(0.7), timeout_s=5, **options)


def timeout_s(world: World) -> float:
    return world.rng.choice([0.05, 0.5, 5, 5]) if world.is_stormy else _PATIENCE_S


async def attempt(world: World, call: Coroutine[Any, Any, T]) -> T:
    """Make the call. In a storm it may be cancelled, at any of its awaits."""
    if not (world.is_stormy and "cancel" in world.plan.faults and world.chance(_CANCELLED_SHARE)):
        return await call

    def cancel() -> None:
        if task.cancel():
            world.count_fault("cancel")

    def cancel_soon() -> None:
        asyncio.get_running_loop().call_later(10 ** world.rng.uniform(-6, -2), cancel)

    async def run() -> T:
        return await _at_await(call, int(world.rng.expovariate(0.7)), cancel_soon)

    task = asyncio.create_task(run())
    try:
        return await task
    except asyncio.CancelledError:
        raise Cancelled from None


async def insist(world: World, call: Callable[[], Awaitable[T]]) -> T:
    """Repeat a call that may be repeated, until it works."""
    while True:
        try:
            return await call()
        except PASSING as error:
            world.note(f"tries again after {error!r}")
            await world.pause(0.2)


async def settle(world: World, client: AsyncClient) -> None:
    """Wait until a change of the catalog whose call failed has been made, or never will be."""
    await asyncio.sleep(LONGEST_DELAY_S)
    # Changes take turns, so one that changes nothing comes after it.
    await insist(world, lambda: client.drop_table("no such table", missing_ok=True))


def check_outcome_may_be_unknown(world: World, error: Exception, began_s: float) -> None:
    """Of a table that was not restored. No other client's clock is an excuse."""
    plan, clock = world.plan, world.scheduler.current.clock
    is_forgotten = 1_000 * (world.now_s - began_s) > plan.constants.get("_KEPT_MS", float("inf"))
    if not (began_s <= world.repartitioned_s or is_forgotten or clock.was_set_back):
        raise Violation(f"a push from {began_s:.3f} s has no reason to end in {error!r}")


@types.coroutine
def _at_await(
    call: Coroutine[Any, Any, T], number: int, act: Callable[[], None]
) -> Generator[Any, None, T]:
    """Run `call`, and `act` when it suspends for the time of that number, from 0."""
    thrown: BaseException | None = None
    while True:
        try:
            awaited = call.throw(thrown) if thrown else call.send(None)
        except StopIteration as end:
            return cast(T, end.value)
        finally:
            thrown = None
        if number == 0:
            act()
        number -= 1
        try:
            yield awaited
        except (Exception, asyncio.CancelledError, Killed) as error:
            thrown = error
