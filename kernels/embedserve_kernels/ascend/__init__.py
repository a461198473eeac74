"""The Ascend 950PR backend. Only asking for `AscendBackend` imports Triton."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .backend import AscendBackend

__all__ = ["AscendBackend"]


def __getattr__(name: str) -> "type[AscendBackend]":
    if name != "AscendBackend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .backend import AscendBackend

    return AscendBackend
