"""The back ends: one package for each kind of device, all with the stages of `stages.Backend`."""

from typing import cast

import torch

from unitfast.kernels import cpu
from unitfast.kernels.stages import Backend


def supports(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


def backend_for(device: torch.device) -> Backend:
    """The back end for one operator call."""
    if device.type == "cpu":
        return cpu.backend()
    try:
        from unitfast.kernels.triton import TritonBackend
    except ImportError as error:
        raise ImportError(
            f"unitfast's GPU kernels need Triton, which comes with torch's CUDA wheel for Linux ({error}). "
            "UnitModule(backend='reference') works without it, slowly."
        ) from error
    return cast(Backend, TritonBackend(device))
