"""UCRT as a step of a data pipeline."""

from typing import Any

from mmcv.transforms import BaseTransform
from mmcv.transforms.utils import cache_randomness
from mmengine.registry import TRANSFORMS

from unitfast.ucrt import UCRT


@TRANSFORMS.register_module()
class UnderwaterColorRandomTransfer(BaseTransform):
    """`unitfast.ucrt.UCRT`, with its arguments, on the uint8 BGR image under "img"."""

    def __init__(self, *args: float, **kwargs: Any) -> None:
        self.ucrt = UCRT(*args, channel_order="bgr", **kwargs)

    @cache_randomness  # lets TransformBroadcaster give several images the same shifts
    def _draw(self) -> dict[str, Any]:
        return self.ucrt.make_params([])

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        self.ucrt.check_inputs([results["img"]])
        results["img"] = self.ucrt.transform(results["img"], self._draw())
        return results

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.ucrt.extra_repr()})"
