"""UnitModule, the underwater image enhancer for object detectors, on fused kernels."""

from unitfast import ops, reference
from unitfast.kernels.cpu.memory import empty_cache
from unitfast.module import UnitModule

__all__ = ["UnitModule", "empty_cache", "ops", "reference"]
