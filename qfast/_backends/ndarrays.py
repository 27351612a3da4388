"""Between NumPy arrays and tensors."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._plan.dtypes import dtype_name


def to_tensor(x: NDArray[Any] | np.generic) -> torch.Tensor:
    array = np.require(native_order(np.asarray(x)), requirements=["C", "A", "W"])
    # NumPy calls an array contiguous whatever the stride of a dimension of size 1, or of an empty
    # array. torch refuses a stride that is negative or not a whole number of elements, even there.
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_array(x: torch.Tensor) -> NDArray[Any]:
    return x.view(getattr(torch, f"uint{8 * x.itemsize}")).numpy().view(numpy_dtype(x.dtype))


def native_order(array: NDArray[Any]) -> NDArray[Any]:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        return np.dtype(dtype_name(dtype) if isinstance(dtype, torch.dtype) else dtype)
    except TypeError:
        raise TypeError(f"NumPy has no {dtype_name(dtype)} until ml_dtypes is imported") from None
