"""How Triton kernels are declared and launched.

A grid is (sample, program). Each program strides over its sample's tiles, so the grid, and with it
the order of every sum, depends on the shapes alone. Nothing is autotuned.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

# Annotations for kernel arguments. Triton would compile again whenever a size or stride became 1
# or a multiple of 16, or a user's tensor lost its alignment; these two kinds are exempt.
Size: TypeAlias = tl.int32
Stride: TypeAlias = tl.int64
Planes: TypeAlias = tl.tensor

# Programs in all, and at most for one sample, whose last program adds up the others' sums.
_PROGRAMS, _MOST_PER_SAMPLE = 1056, 528
# Fewer where each program leaves a whole weight gradient behind.
_WEIGHT_PROGRAMS = 528


def kernel(function: Callable[..., None]) -> Any:
    kinds = function.__annotations__.items()
    exempt = [name for name, kind in kinds if kind is Size or kind is Stride or kind is Planes]
    return triton.jit(function, do_not_specialize=exempt)


def planes(tensor: Tensor | None) -> tuple[Any, ...]:
    """A [N, 3, H, W] tensor as five arguments: `Planes` and four of `Stride`."""
    return (None, 0, 0, 0, 0) if tensor is None else (tensor, *tensor.stride())


class Sums(NamedTuple):
    """Scratch for a sum over a sample's programs."""

    partials: Tensor  # [sample, program, slot, lane]
    tickets: Tensor  # [sample], zeroed


class Launcher:
    """The state of one operator call."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Follows the switch that stock convolutions follow.
        self.dot_precision = "tf32" if torch.backends.cudnn.conv.fp32_precision == "tf32" else "ieee"  # type: ignore[attr-defined]
        self._tickets: list[Tensor] = []

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def scratch(self, like: Tensor, *shape: int) -> Tensor:
        return self.empty(shape, like.dtype, self.device)

    def launch(self, function: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        with torch.cuda.device(self.device):  # Triton takes the current device and its current stream
            function[grid](*arguments, **constants)

    def tickets(self, count: int, device: torch.device) -> Tensor:
        """Zeroed counters. One fill serves a whole call."""
        if not self._tickets or len(self._tickets[-1]) < count:
            self._tickets = list(
                torch.zeros(32, -(-count // 4) * 8, dtype=torch.int32, device=device).unbind()
            )
        return self._tickets.pop()[:count]

    def sums(self, grid: tuple[int, ...], like: Tensor, lanes: int, slots: int = 2) -> Sums:
        return Sums(self.scratch(like, grid[0], grid[1], slots, lanes), self.tickets(grid[0], self.device))


def grid_for(samples: int, pixels: int, tile: int, weights: bool = False) -> tuple[int, int]:
    tiles = -(-pixels // tile)
    most = min(max((_WEIGHT_PROGRAMS if weights else _PROGRAMS) // samples, 1), _MOST_PER_SAMPLE)
    return samples, -(-tiles // -(-tiles // most))  # as few as take no more turns
