"""Batches of arrays as batches of tensors."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tensorferry.errors import UnsupportedError
from tensorferry.records.decode.ragged import Ragged

# A batch may have hundreds of these, so they skip the other checks.
_USUAL = {np.dtype(np.float32), np.dtype(np.int64)}


def to_tensors(value: Any) -> Any:
    """Numbers become tensors over the same memory. Bytes, which a tensor cannot hold, stay in object arrays."""
    if type(value) is np.ndarray and value.dtype in _USUAL and value.flags.carray:
        return torch.from_numpy(value)
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OSU":
        return _tensor_of(value)
    if isinstance(value, dict):
        return {key: to_tensors(inner) for key, inner in value.items()}
    if isinstance(value, Ragged):
        return Ragged(to_tensors(value.values), to_tensors(value.offsets))
    if not isinstance(value, np.ndarray) or not value.size or not isinstance(value.flat[0], np.ndarray):
        return value
    items = (to_tensors(item) for item in value.flat)
    return np.fromiter(items, object, value.size).reshape(value.shape)


def _tensor_of(array: NDArray[Any]) -> torch.Tensor:
    if not array.flags.carray:
        array = array.copy()
    if array.dtype.isbuiltin != 2:
        return torch.from_numpy(array)
    # One of ml_dtypes' types. Where torch has it, it has the same name and bits.
    if not array.dtype.name.startswith(("bfloat", "float8")) or not hasattr(torch, array.dtype.name):
        raise UnsupportedError(f"torch has no {array.dtype.name} tensors. Convert them in a decode function.")
    return torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(getattr(torch, array.dtype.name))
