"""The four element types of a table."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from embedserve.core.errors import InvalidArgument

Array: TypeAlias = NDArray[Any]
Keys: TypeAlias = NDArray[np.int64]
Positions: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]
DType: TypeAlias = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)  # of keys and offsets

FLOATS = (FLOAT32, FLOAT16, BFLOAT16)
DTYPES = {dtype.name: dtype for dtype in (*FLOATS, INT32)}


def dtype_name(spelling: Any) -> str:
    """The name of a table type given as a string, a NumPy type or a torch type."""
    name = getattr(spelling, "__name__", None) or str(spelling).removeprefix("torch.")
    if name not in DTYPES:
        raise InvalidArgument(f"dtype must be one of {', '.join(DTYPES)}; got {spelling!r}")
    return name
