"""Enhancing PIL images and NumPy arrays."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from unitfast.core import colour
from unitfast.core.borders import Pixels
from unitfast.core.steady import Steady
from unitfast.io import images

Picture = TypeVar("Picture", np.ndarray, Image.Image)

MOST_STRENGTH = 2.0
_THUMBNAIL_SIDE = 96


class Enhancer(Protocol):
    def parameters(self) -> Iterator[Tensor]: ...

    def predict(self, x: Tensor, show: Any = False) -> Any: ...

    def _enhance_into(
        self, image: Tensor, out: Tensor, transmission: Tensor | None = None, grade: Tensor | None = None
    ) -> None: ...

    def _survey(self, image: Tensor) -> tuple[Tensor | None, Tensor]: ...

    def _sized_for(self, height: int, width: int) -> "Enhancer": ...

    def _new_frame(self, shape: tuple[int, ...]) -> np.ndarray: ...


class Look(NamedTuple):
    """The options of `enhance`."""

    compare: bool
    colour: bool
    strength: float
    steady: Steady | None


def checked_strength(strength: float) -> float:
    if not isinstance(strength, Real) or not 0 <= strength <= MOST_STRENGTH:
        raise ValueError(f"strength must be a number from 0 to {MOST_STRENGTH:g}, got {strength!r}")
    return float(strength)


def _span(mask: np.ndarray, axis: int) -> slice:
    flags = np.asarray(mask.any(1 - axis))
    return slice(flags.argmax(), len(flags) - flags[::-1].argmax())


def enhance_visible(
    function: Callable[[np.ndarray], np.ndarray], pixels: np.ndarray, alpha: np.ndarray | None
) -> np.ndarray:
    """Transparent pixels come back unchanged, and stay out of A: `function` sees the others' mean there.

    `function` takes [H, W, 3] and returns one such panel or a comparison's three.
    """
    if alpha is None or alpha.all():
        return function(pixels)
    visible = alpha > 0
    box = _span(visible, 0), _span(visible, 1)
    filled, inside = pixels[box].copy(), visible[box]
    for channel in np.moveaxis(filled, -1, 0):
        channel[~inside] = round(channel.sum(where=inside, dtype=np.int64) / max(np.count_nonzero(inside), 1))
    panels = function(filled).reshape(len(filled), -1, *filled.shape[1:])  # [H, 1 or 3, W, 3]
    del filled
    result = np.repeat(pixels[:, None], panels.shape[1], 1)
    result[:, 1:-1] = np.iinfo(pixels.dtype).max  # t is 1
    np.copyto(result[box[0], :, box[1]], panels, where=inside[:, None, :, None])
    return result.reshape(len(pixels), -1, 3)


def _floats(module: Enhancer, pixels: np.ndarray) -> Tensor:
    weight = next(module.parameters())
    image = images.as_tensor(pixels).to(weight.device).to(torch.promote_types(weight.dtype, torch.float32))
    return image.div_(np.iinfo(pixels.dtype).max)


def _chosen_correction(module: Enhancer, thumbnail: np.ndarray) -> np.ndarray:
    image = _floats(module, thumbnail)
    _, t, light = module._sized_for(*image.shape[1:]).predict(image, show=True)
    given, enhanced = (x.cpu().numpy() for x in (image, (image - light) / t + light))
    scene = colour.scene(given)
    return colour.correction(*(x.reshape(3, -1).compress(scene.ravel(), 1) for x in (given, enhanced)))


def _correction(module: Enhancer, pixels: Pixels, steady: Steady) -> np.ndarray:
    """The colour transform must exist before the last sweep, so it is chosen on a thumbnail's J."""
    height, width = pixels.shape[:2]
    step = max(round(math.sqrt(height * width) / _THUMBNAIL_SIDE), 1)
    thumbnail = np.asarray(pixels[::step, ::step]).copy()
    sample = thumbnail.reshape(-1, 3).T.astype(np.float32, order="C") / np.iinfo(pixels.dtype).max
    return steady.colour(sample, partial(_chosen_correction, module, thumbnail))


def grade_of(module: Enhancer, pixels: Pixels, look: Look, steady: Steady) -> np.ndarray | None:
    """As `reference.graded` takes it, or None for plain J. A strength above 1 adds contrast only."""
    if not look.colour and look.strength == 1:
        return None
    transform = colour.NEUTRAL
    if look.colour:
        transform = transform + min(look.strength, 1) * (_correction(module, pixels, steady) - transform)
    return np.column_stack([transform, np.full(3, look.strength)])


def _write_deep(module: Enhancer, pixels: np.ndarray, panels: list[np.ndarray], grade: Tensor | None) -> None:
    """The kernels read and write only bytes directly, so 16 bits go through floating point."""
    image = _floats(module, pixels)
    if grade is None and len(panels) == 1:
        results = [module.predict(image)]
    else:
        enhanced, t, light = module.predict(image, show=True)
        if grade is not None:
            grade = grade.to(image)
            enhanced.copy_(image).sub_(light).div_(t).add_(light).lerp_(image, 1 - grade[..., 4, None, None])
            enhanced = grade[..., 3:4].baddbmm(grade[..., :3], enhanced.flatten(2)).view(image.shape)
            if (bars := module._survey(image)[0]) is not None:
                enhanced = torch.where(bars, image, enhanced)
        results = [enhanced, t]
    del image
    for panel, result in zip(panels, results, strict=False):
        levels = result.mul_(65535).nan_to_num_().clamp_(0, 65535).round_()
        np.copyto(panel, levels.movedim(1, -1).cpu().numpy(), casting="unsafe")


def _write(module: Enhancer, pixels: np.ndarray, panels: list[np.ndarray], grade: Tensor | None) -> None:
    """Fills `panels`, which are J and perhaps t. All are [N, H, W, 3]."""
    module = module._sized_for(*pixels.shape[1:3])
    if pixels.dtype == np.uint16:
        _write_deep(module, pixels, panels, grade)
        return
    image = images.as_tensor(pixels).to(next(module.parameters()).device)
    targets = [images.as_tensor(panel) for panel in panels]
    results = targets if image.is_cpu else [torch.empty_like(image) for _ in panels]
    module._enhance_into(image, results[0], results[1] if results[1:] else None, grade)
    if not image.is_cpu:
        for target, result in zip(targets, results, strict=True):
            target.copy_(result)


def _enhance_batch(module: Enhancer, batch: np.ndarray, look: Look) -> np.ndarray:
    """Only what lies inside a picture's bars is enhanced, so that they stay out of A and the network."""
    count, height, width, _ = batch.shape
    shape = (count, height, 3 if look.compare else 1, width, 3)
    out = (
        module._new_frame(shape) if look.steady and batch.dtype == np.uint8 else np.empty(shape, batch.dtype)
    )
    panels = [out[:, :, -1], out[:, :, 1]] if look.compare else [out[:, :, 0]]
    if look.compare:
        out[:, :, 0] = batch
    borders, grades = [], []
    for pixels in batch:
        steady = look.steady or Steady()
        borders.append(steady.borders(pixels))
        if (own := grade_of(module, pixels[borders[-1].inside(height, width)], look, steady)) is not None:
            grades.append(own)

    groups = [slice(0, count)] if len(set(borders)) == 1 else [slice(n, n + 1) for n in range(count)]
    for group in groups:
        bars = borders[group.start]
        for rows, columns in bars.areas(height, width):
            out[group, rows, -1, columns] = batch[group, rows, columns]
            out[group, rows, 1:-1, columns] = np.iinfo(batch.dtype).max  # t is 1
        inside = group, *bars.inside(height, width)
        grade = torch.from_numpy(np.stack(grades[group])) if grades else None
        _write(module, batch[inside], [panel[inside] for panel in panels], grade)
    return out.reshape(count, height, out.shape[2] * width, 3)


def enhance(module: Enhancer, picture: Picture, channel_order: str, look: Look) -> Picture:
    if isinstance(picture, Image.Image):
        upright, metadata = images.decode(picture.copy())
        function = partial(enhance, module, channel_order="rgb", look=look)
        return images.encode(enhance_visible(function, upright, metadata.alpha), metadata)
    images.check_pixels(picture)
    if 0 in picture.shape[-3:]:
        raise ValueError(
            f"a picture must be at least 1 pixel high and wide, but its shape is {picture.shape}"
        )
    if channel_order == "bgr":
        return images.reverse_channels(enhance(module, images.reverse_channels(picture), "rgb", look))
    if picture.ndim == 3:
        return _enhance_batch(module, picture[None], look)[0]
    return _enhance_batch(module, picture, look)
