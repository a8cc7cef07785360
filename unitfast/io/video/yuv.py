"""A decoded frame that stays in 4:2:0, since going to RGB and back costs more than enhancing it."""

from functools import cache
from typing import Any, cast

import av
import numpy as np
from av.video.reformatter import ColorRange

# Red's and blue's shares of luma, by FFmpeg's code for the matrix. It reads an unspecified one as BT.601.
_SHARES = {1: (0.2126, 0.0722), 9: (0.2627, 0.0593)} | dict.fromkeys((2, 5, 6), (0.299, 0.114))
_FULL_RANGE_FORMAT = "yuvj420p"


@cache
def _matrices(code: int, is_full_range: bool) -> tuple[np.ndarray, np.ndarray]:
    red, blue = _SHARES[code]
    black, luma_span, chroma_span = (0, 255, 255) if is_full_range else (16, 219, 224)
    luma = np.array([red, 1 - red - blue, blue])
    to_yuv = np.eye(4)
    to_yuv[0, :3] = luma_span * luma
    to_yuv[1, :3] = chroma_span * ([0, 0, 1] - luma) / (2 - 2 * blue)
    to_yuv[2, :3] = chroma_span * ([1, 0, 0] - luma) / (2 - 2 * red)
    to_yuv[:3, 3] = black, 128, 128
    return np.linalg.inv(to_yuv)[:3].astype(np.float32), to_yuv[:3].astype(np.float32)


class YuvPixels:
    """Slices like an RGB array of [H, W, 3], and converts only the pixels that NumPy then asks for.

    Attributes:
        planes: Luma, blue chroma and red chroma, of the whole frame.
        to_rgb: [3, 4], from the planes' levels to 0..1. The last column is an offset. `to_yuv` undoes it.
    """

    dtype = np.dtype(np.uint8)

    def __init__(self, frame: av.VideoFrame) -> None:
        self.frame = frame
        self.planes = [
            np.frombuffer(cast(Any, plane), np.uint8).reshape(plane.height, -1)[:, : plane.width]
            for plane in frame.planes
        ]
        is_full_range = frame.format.name == _FULL_RANGE_FORMAT or frame.color_range == ColorRange.JPEG
        self._range = ColorRange.JPEG if is_full_range else ColorRange.MPEG
        self.to_rgb, self.to_yuv = _matrices(frame.colorspace, is_full_range)
        self._axes = [(0, range(frame.height)), (1, range(frame.width))]  # of the frame, and the part in view

    @staticmethod
    def can_hold(frame: av.VideoFrame) -> bool:
        return (
            frame.format.name in ("yuv420p", _FULL_RANGE_FORMAT)
            and frame.colorspace in _SHARES
            and frame.width % 2 == frame.height % 2 == 0
            and frame.planes[0].line_size > 0
        )

    def blank(self) -> "YuvPixels":
        """An unwritten frame of the same form."""
        frame = av.VideoFrame(self.frame.width, self.frame.height, "yuv420p")
        frame.colorspace, frame.color_range = self.frame.colorspace, self._range
        return YuvPixels(frame)

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self._axes[0][1]), len(self._axes[1][1]), 3

    def __len__(self) -> int:
        return self.shape[0]

    def _with_axes(self, axes: list[tuple[int, range]]) -> "YuvPixels":
        view = object.__new__(YuvPixels)
        view.__dict__ = self.__dict__ | {"_axes": axes}
        return view

    def __getitem__(self, parts: tuple[slice, slice]) -> "YuvPixels":
        return self._with_axes(
            [(axis, span[part]) for (axis, span), part in zip(self._axes, parts, strict=True)]
        )

    def swapaxes(self, first: int, second: int) -> "YuvPixels":
        """Rows and columns: the channels stay last."""
        return self._with_axes(self._axes[::-1])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        sparsest_first = sorted(self._axes, key=lambda axis: len(axis[1]))
        places = [(axis, np.arange(span.start, span.stop, span.step)) for axis, span in sparsest_first]
        size = [len(span) for _, span in sorted(self._axes, key=lambda axis: axis[0])]
        levels = np.ones((4, *size), np.float32)
        for index, plane in enumerate(self.planes):
            for axis, taken in places:
                plane = plane[(slice(None),) * axis + (taken // 2 if index else taken,)]
            levels[index] = plane
        rgb = ((255 * self.to_rgb) @ levels.reshape(4, -1)).clip(0, 255).round().astype(np.uint8)
        return rgb.reshape(3, *size).transpose(*(axis + 1 for axis, _ in self._axes), 0)
