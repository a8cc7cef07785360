"""Records a pass's stage calls once for each layout, so that later passes run them with no Python between.

The recording runs on stand-ins: meta tensors whose storage offset names a slot and a place in it.
A replay gives each slot an address. All of a pass's own tensors lie in one buffer.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unitfast.kernels.stages import Work

Layout = tuple[torch.dtype, Sequence[int], Sequence[int]]
_ALIGNMENT = 64
# A buffer this large lends its memory to smaller ones, which nearly halves the peak. Below that, only
# buffers of one size share: each row then stays in the cache of the core that had it.
_SMALLEST_TO_DIVIDE = 100 << 20


class Recording(NamedTuple):
    tape: Any
    dtype: torch.dtype
    scratch_bytes: int
    scratch_offsets: list[int]


class _Scratch(NamedTuple):
    size: int
    steps: list[int]  # that use it


def _place(buffers: Sequence[_Scratch]) -> list[int]:
    """Offsets at which no two buffers that are in use together overlap: the largest first, each lowest."""
    offsets: dict[int, int] = {}
    divide = max(buffer.size for buffer in buffers) >= _SMALLEST_TO_DIVIDE
    for index in sorted(range(len(buffers)), key=lambda index: -buffers[index].size):
        (size, steps), offset = buffers[index], 0
        for start, (other_size, other_steps) in sorted((at, buffers[other]) for other, at in offsets.items()):
            apart = other_steps[-1] < steps[0] or steps[-1] < other_steps[0]
            if start < offset + size and not (apart and (divide or size == other_size)):
                offset = max(offset, start + other_size)
        offsets[index] = offset
    return [offsets[index] for index in range(len(buffers))]


class _Recorder:
    def __init__(self, extension: ModuleType, dtype: torch.dtype) -> None:
        self.tape = extension.DoubleTape() if dtype == torch.float64 else extension.FloatTape()
        self.scratch: dict[int, _Scratch] = {}
        self._slot_bytes, self._slots, self._steps = extension.slot_bytes, 0, 0

    def stand_in(self, dtype: torch.dtype, shape: Sequence[int], stride: Sequence[int]) -> Tensor:
        self._slots += 1
        return _all_memory(dtype).as_strided(shape, stride, self._slots * self._slot_bytes // dtype.itemsize)

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        self.scratch[self._slots] = _Scratch(size + -size % _ALIGNMENT, [])
        return self.stand_in(dtype, shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])

    def __getattr__(self, name: str) -> Callable[..., None]:
        def add(*arguments: Any) -> None:
            for slot in self.scratch.keys() & getattr(self.tape, name)(*arguments):
                self.scratch[slot].steps.append(self._steps)
            self._steps += 1

        return add


@functools.cache
def _all_memory(dtype: torch.dtype) -> Tensor:
    return torch.empty_strided([(1 << 62) // dtype.itemsize], [1], dtype=dtype, device="meta")


@functools.lru_cache(256)
def record(
    extension: ModuleType, work: Work, groups: Sequence[Sequence[Layout | None]], *settings: Hashable
) -> Recording:
    """The slots are the groups' tensors, then the scratch."""
    single = all(layout is None or layout[0] != torch.float64 for group in groups for layout in group)
    dtype = torch.float32 if single else torch.float64
    recorder: Any = _Recorder(extension, dtype)
    work(
        recorder,
        *([layout and recorder.stand_in(*layout) for layout in group] for group in groups),
        *settings,
    )
    buffers = list(recorder.scratch.values())
    offsets = _place(buffers)
    size = max(offset + buffer.size for offset, buffer in zip(offsets, buffers, strict=True))
    return Recording(recorder.tape, dtype, size, offsets)
