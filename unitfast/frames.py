"""`enhance` for video frames that stay in YUV, on the CPU's kernels."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from unitfast import kernels
from unitfast.core import pictures
from unitfast.core.borders import Borders
from unitfast.core.steady import Steady
from unitfast.module import UnitModule
from unitfast.ops.schedule import reduced

if TYPE_CHECKING:
    from unitfast.io.video.yuv import YuvPixels


_CPU = torch.device("cpu")


def stay_in_yuv(module: UnitModule, height: int, width: int) -> bool:
    """Whether `enhance` takes such frames. At full size the network needs them in RGB anyway."""
    return module.downscale_for(height, width) > 1 and module.active_backend().startswith("cpu")


def _bars(pixels: "YuvPixels", borders: Borders) -> list[tuple[np.ndarray, Borders]]:
    """Each plane with its own bars."""
    halves = Borders(*(depth // 2 for depth in borders))
    return list(zip(pixels.planes, (borders, halves, halves), strict=True))


def _inside(pixels: "YuvPixels", borders: Borders) -> tuple[Tensor, ...]:
    return tuple(torch.from_numpy(plane[bars.inside(*plane.shape)]) for plane, bars in _bars(pixels, borders))


@torch.no_grad()
def enhance(
    module: UnitModule, pixels: "YuvPixels", steady: Steady, colour: bool = False, strength: float = 1
) -> "YuvPixels":
    """As `module.enhance`, but the whole frame's size sets the factor, and A is the small picture's."""
    # A bar of odd depth shares its chroma with the next line.
    borders = Borders(*(depth + depth % 2 for depth in steady.borders(pixels)))
    picture = pixels[borders.inside(*pixels.shape[:2])]
    grade = pictures.grade_of(module, picture, pictures.Look(False, colour, strength, steady), steady)

    result = pixels.blank()
    for target, (plane, bars) in zip(result.planes, _bars(pixels, borders), strict=True):
        for area in bars.areas(*plane.shape):
            target[area] = plane[area]

    stages: Any = kernels.backend_for(_CPU)  # it alone has these two stages
    factor = module.downscale_for(*pixels.shape[:2])
    frame, to_rgb, to_yuv = _inside(pixels, borders), *map(torch.from_numpy, (pixels.to_rgb, pixels.to_yuv))
    small = stages.empty((1, 3, *reduced(picture.shape[:2], factor)), torch.float32, _CPU)
    stages.shrink_yuv(frame, to_rgb, factor, small[0])
    _, t, light = module._with_downscale(1).predict(small, show=True)
    stages.restore_yuv(
        frame,
        to_rgb,
        to_yuv,
        light.flatten(1).float(),
        None if grade is None else torch.from_numpy(grade).float()[None],
        t.float().contiguous(),
        factor,
        _inside(result, borders),
    )
    return result
