"""Reuse of large buffers. malloc returns them to the system, and faulting their pages in again
can take as long as the kernels that fill them."""

import math
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_SMALLEST = 1 << 17
_MOST_IDLE = 1 << 30
_ALIGNMENT = 64

# Idle blocks by log2 of their size. Pages past a tensor's end are never touched, so rounding up
# costs address space only. No lock: a finaliser can run anywhere, and list operations are atomic.
_idle: list[list[np.ndarray]] = [[] for _ in range(64)]


def empty_cache() -> None:
    """Returns the CPU kernels' idle buffers, at most 1 GiB, to the system."""
    for blocks in _idle:
        blocks.clear()


def _release(order: int, block: np.ndarray) -> None:
    if block.size > _MOST_IDLE:
        return
    if block.size + sum(len(blocks) << size for size, blocks in enumerate(_idle) if blocks) > _MOST_IDLE:
        empty_cache()
    _idle[order].append(block)


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST:
        return torch.empty(shape, dtype=dtype, device="cpu")
    order = (size - 1).bit_length()
    try:
        block = _idle[order].pop()
    except IndexError:
        block = np.empty((1 << order) + _ALIGNMENT, np.uint8)  # NumPy asks for huge pages
        block = block[-block.ctypes.data % _ALIGNMENT :][: 1 << order]
    lease = block[:size]  # lives exactly as long as the tensor's storage
    weakref.finalize(lease, _release, order, block).atexit = False
    storage = torch.from_numpy(lease).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage).resize_(shape)
