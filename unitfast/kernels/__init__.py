"""The back ends: one package for each kind of device, all with the stages of `stages.Backend`."""

import torch

from unitfast.kernels import cpu
from unitfast.kernels.stages import Backend


def supports(device: torch.device) -> bool:
    return device.type == "cpu"


def backend_for(device: torch.device) -> Backend:
    return cpu.backend()
