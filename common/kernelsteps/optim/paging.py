"""State in managed memory, which the driver moves to the host when the GPU's own runs short."""

import math
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from kernelsteps.runtime import backends, cards, dtypes, memory

SMALLEST_PAGED = 100_000  # elements. Less would save too little to pay for a prefetch

_managed: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # by address


def _is_pageable(shape: Sequence[int], device: torch.device) -> bool:
    if math.prod(shape) < SMALLEST_PAGED or device.type != "cuda" or backends.backend() != "gpu":
        return False
    # Without that, managed memory cannot exceed the GPU's own, so it would gain nothing, and the
    # host would crash if it touched a page while any kernel ran.
    return cards.card(device.index).concurrent_managed_access


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device, paged: bool) -> Tensor:
    """An uninitialized tensor. torch takes a managed one for any other on that GPU."""
    if not (paged and _is_pageable(shape, device)):
        return torch.empty(shape, dtype=dtype, device=device)
    with torch.cuda.device(device):
        array = memory.managed_empty(tuple(shape), dtypes.of(dtype))
        tensor = torch.as_tensor(array, device=device)
    _managed[tensor.data_ptr()] = tensor
    return tensor


def _is_managed(tensor: Tensor) -> bool:
    return tensor.data_ptr() in _managed


def prefetch(tensors: Iterable[Tensor]) -> None:
    """Queue the return of those that are managed. A kernel would fetch them page by page."""
    for tensor in filter(_is_managed, tensors) if _managed else ():
        stream = torch.cuda.current_stream(tensor.device)
        memory.prefetch(tensor, tensor.device.index, stream=stream)
