"""All that differs between `Client` and `AsyncClient`: how to wait, and which gRPC to use.

The client's logic is written once, as coroutines. On `AsyncioRuntime` they suspend. On
`ThreadRuntime` every await blocks instead, so that a coroutine runs to its end in the caller's own
thread, with no event loop.
"""

from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeAlias

from embedserve.core.errors import Error

Metadata: TypeAlias = tuple[tuple[str, str], ...]
# Gives its bytes when its turn to be written comes, or None if it is no longer wanted.
Request: TypeAlias = Callable[[], bytes | None]


class Signal(Protocol):
    """Set once, and awaited by one caller."""

    def set(self) -> None: ...

    async def wait(self, timeout_s: float | None) -> bool:
        """Whether it was set in time."""


class Channel(Protocol):
    async def call(self, path: str, request: bytes, timeout_s: float) -> bytes:
        """One unary call. Raises only `Error`."""

    def stream(
        self,
        path: str,
        on_reply: Callable[[bytes], None],
        on_end: Callable[[Error], None],
        quick: bool,
    ) -> Callable[[Request], None]:
        """Open a stream, and return the function that queues a request on it without blocking.

        A `quick` `on_reply` never waits, so it may run where it holds up the whole channel.
        """

    async def close(self) -> None: ...


class Runtime(Protocol):
    def channel(self, target: str, metadata: Metadata) -> Channel: ...

    def check_caller(self) -> None:
        """Refuse a caller that its connections cannot serve."""

    def signal(self) -> Signal: ...

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` in the background."""

    def expose(self, work: Coroutine[Any, Any, None]) -> Any:
        """What a user's call returns for `work`: the coroutine, or its result."""

    async def sleep(self, seconds: float) -> None: ...
