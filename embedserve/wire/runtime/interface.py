"""All that differs between `Client` and `AsyncClient`: how to wait, and who does the I/O.

The client's logic is written once, as coroutines. On an event loop they suspend. On threads every
await blocks instead, so that a coroutine runs to its end in the caller's own thread.
"""

from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias, TypeVar

from embedserve.wire.addresses import Address
from embedserve.wire.credentials import Credentials
from embedserve.wire.http2.connection import Connection

T = TypeVar("T")

Metadata: TypeAlias = tuple[tuple[str, str], ...]


class Promise(Protocol[T]):
    """A value that one caller waits for."""

    def set(self, value: T) -> None:
        """Call under the runtime's lock. Only the first value counts."""

    async def wait(self, deadline: float | None) -> T | None:
        """The value, or None if it has not come by `deadline`, on the monotonic clock."""


class Channel(Protocol):
    """Unary calls, by grpcio."""

    async def call(self, path: str, request: bytes, timeout_s: float) -> bytes:
        """Raises only `Error`."""

    async def close(self) -> None: ...


class Runtime(Protocol):
    """`lock` guards its connections and all that their handlers touch. Handlers run under it."""

    lock: AbstractContextManager[Any]
    credentials: Credentials

    def check_caller(self) -> None:
        """Refuse a caller that its connections cannot serve."""

    def channel(self, address: Address, metadata: Metadata = ()) -> Channel: ...

    async def connect(self, address: Address) -> Connection:
        """A new HTTP/2 connection, which the runtime then polls. Raises `OSError`."""

    def keep_polling(self, is_needed: Callable[[], bool]) -> None:
        """Poll promptly for as long as `is_needed`, even while no caller waits."""

    def promise(self) -> Promise[Any]: ...

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` in the background."""

    def expose(self, work: Coroutine[Any, Any, None]) -> Any:
        """What a user's call returns for `work`: the coroutine, or its result."""

    async def sleep(self, seconds: float) -> None: ...

    def close(self) -> None:
        """Close every connection."""

    def close_soon(self) -> None:
        """`close`, from any thread, and without waiting for the lock."""
