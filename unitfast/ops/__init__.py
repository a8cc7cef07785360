"""Differentiable operators on the same kernels as the module."""

from unitfast.ops.depthwise import depthwise_conv
from unitfast.ops.inversion import koschmieder_inverse
from unitfast.ops.losses import unit_losses

__all__ = ["depthwise_conv", "koschmieder_inverse", "unit_losses"]
