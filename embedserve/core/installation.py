"""Says what to install, where the package embedserve-client is not enough."""

from collections.abc import Iterator
from contextlib import contextmanager

# The modules of the requirements that embedserve has, and embedserve-client has not.
FULL_PACKAGE_MODULES = frozenset(
    {
        "cryptography",
        "grpc_health",
        "grpc_reflection",
        "numba",
        "prometheus_client",
        "pyarrow",
        "pydantic",
        "ray",
        "safetensors",
        "torch",
        "uvloop",
    }
)
_FULL_PACKAGE = (
    "run `pip uninstall embedserve-client`, then `pip install .` in the root of embedserve's source"
)


class NotInstalled(ModuleNotFoundError):
    """Its message says what to install."""


@contextmanager
def advising_to_install(what: str, remedy: str = _FULL_PACKAGE) -> Iterator[None]:
    """Around imports that `what` needs, and that embedserve-client may lack."""
    try:
        yield
    except NotInstalled:
        raise
    except ModuleNotFoundError as missing:
        module = (missing.name or "").partition(".")[0]
        module = "numba" if module == "llvmlite" else module  # which Numba brings
        if module not in FULL_PACKAGE_MODULES:
            raise
        raise NotInstalled(
            f"{what} needs {module}, which embedserve-client leaves out: {remedy}", name=module
        ) from None
