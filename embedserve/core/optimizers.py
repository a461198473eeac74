"""The rules by which `apply_gradients` steps a row. Their state is float32, and starts at zero.

Each follows its namesake in torch.optim, for the rows of a batch only: `weight_decay` adds that
multiple of the row to its gradient.
"""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, TypeAlias

from embedserve.core.errors import InvalidArgument
from embedserve.core.scalars import as_number

# An eps below this is zero to a kernel that flushes subnormals, and a zero gradient then gives NaN.
_SMALLEST_EPS = 1e-30


@dataclass(frozen=True)
class _Optimizer:
    kind: ClassVar[str]
    lr: float
    _: KW_ONLY
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        for field, least in {"lr": 0, "weight_decay": 0, "eps": _SMALLEST_EPS}.items():
            if hasattr(self, field):
                what = f"{type(self).__name__}'s {field}"
                number = as_number(getattr(self, field), what)
                if number < least:
                    raise InvalidArgument(f"{what} must be at least {least}; got {number}")
                object.__setattr__(self, field, number)

    def state_dim(self, dim: int) -> int:
        """How many numbers of state go with a row of `dim` elements."""
        return 0


@dataclass(frozen=True)
class SGD(_Optimizer):
    """No state."""

    kind = "sgd"


@dataclass(frozen=True, kw_only=True)
class Adagrad(_Optimizer):
    """State: each element's sum of squared gradients."""

    kind = "adagrad"
    eps: float = 1e-10

    def state_dim(self, dim: int) -> int:
        return dim


@dataclass(frozen=True, kw_only=True)
class RowwiseAdagrad(_Optimizer):
    """State: one sum a row, of the mean of its squared gradients, as in FBGEMM."""

    kind = "rowwise_adagrad"
    eps: float = 1e-8

    def state_dim(self, dim: int) -> int:
        return 1


@dataclass(frozen=True)
class Adam(_Optimizer):
    """State: first moments, second moments, and the row's own count of steps."""

    kind = "adam"
    lr: float = 1e-3
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        given = self.betas if isinstance(self.betas, tuple | list) else ()
        betas = tuple(as_number(beta, "each of Adam's betas") for beta in given)
        if len(betas) != 2 or not all(0 <= beta <= 1 - 2**-24 for beta in betas):
            raise InvalidArgument(f"Adam's betas must be two numbers in [0, 1); got {self.betas!r}")
        object.__setattr__(self, "betas", betas)

    def state_dim(self, dim: int) -> int:
        return 2 * dim + 1


Optimizer: TypeAlias = SGD | Adagrad | RowwiseAdagrad | Adam
OPTIMIZERS: dict[str, type[Optimizer]] = {
    "sgd": SGD,
    "adagrad": Adagrad,
    "rowwise_adagrad": RowwiseAdagrad,
    "adam": Adam,
}
