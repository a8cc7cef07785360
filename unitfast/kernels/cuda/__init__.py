"""The depthwise stages of csrc/cuda. The extension exists only where nvcc was found at install."""

import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from unitfast.kernels.stages import Activation, Gradient


def _extension() -> ModuleType:
    return importlib.import_module(f"{__name__}._depthwise")


def loads(device: torch.device) -> bool:
    """Whether the extension was built and has kernels that this device and its driver can run."""
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        return False
    try:
        extension = _extension()
    except ImportError:
        return False
    with torch.cuda.device(device):
        return extension.loads(torch.cuda.current_device())


class CudaDepthwise:
    """The four depthwise stages, one launch each.

    Args:
        tickets: `tickets(count, device)` gives that many int32 zeros, which a kernel counts up.
        fallback: Has the same four stages. It gets the calls that the kernels do not cover: sizes
            outside 3 to 13, float64 mixed with narrower activations, a misaligned `Activation`,
            and tiles that exceed the device's shared memory.
        on_host: Runs the kernels' source on CPU tensors, one thread after another, for tests.
    """

    def __init__(
        self, tickets: Callable[[int, torch.device], Tensor], fallback: Any, on_host: bool = False
    ) -> None:
        self._extension = _extension()
        self._tickets, self._fallback, self._on_host = tickets, fallback, on_host
        self.reverse_host_order = False  # of blocks and threads; a race shows as a change in the result

    def depthwise(self, x: Activation, weights: Sequence[Tensor], outs: Sequence[Activation]) -> None:
        self._run("depthwise", x.raw.device, x, weights, outs)

    def depthwise_backward(
        self, dzs: Sequence[Gradient], weights: Sequence[Tensor], dweights: Sequence[Tensor], dx: Gradient
    ) -> None:
        self._run("depthwise_backward", dx.upstream.device, dzs, weights, dweights, dx)

    def depthwise_conv(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        self._run("depthwise_conv", x.device, x, weight, out)

    def depthwise_conv_backward(
        self, dout: Tensor, x: Tensor, weight: Tensor, dx: Tensor | None, dweight: Tensor | None
    ) -> None:
        self._run("depthwise_conv_backward", x.device, dout, x, weight, dx, dweight)

    def _run(self, name: str, device: torch.device, *arguments: Any) -> None:
        if device.type != ("cpu" if self._on_host else "cuda"):
            raise ValueError(f"CudaDepthwise(on_host={self._on_host}) cannot run on {device}")

        def workspace(elements: int, float64: bool, tickets: int) -> tuple[Tensor, Tensor]:
            dtype = torch.float64 if float64 else torch.float32
            return torch.empty(elements, dtype=dtype, device=device), self._tickets(tickets, device)

        def run(index: int, stream: int) -> bool:
            target = self._extension.Target(index, stream, self.reverse_host_order, workspace)
            return getattr(self._extension, name)(target, *arguments)

        if self._on_host:
            covered = run(-1, 0)
        else:
            with torch.cuda.device(device):
                covered = run(device.index, torch.cuda.current_stream(device).cuda_stream)
        if not covered:
            getattr(self._fallback, name)(*arguments)
