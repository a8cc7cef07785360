"""Training views of the pictures: crops at many zooms, some in other water."""

import math

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageStat

from unitfast.core.borders import Borders, find_borders

WORKING_SIZE = 250  # the sqrt(H * W) that `enhance` brings a picture near for the network
LEAST_SIDE = 32
_KEPT_SIZE = 360
_BLANK = 1.0  # a standard deviation, in levels


def reduced(pixels: np.ndarray) -> Image.Image | None:
    """Of uint8 [H, W, 3], as much as training uses: no bars, and nothing of a blank or tiny picture."""
    picture = Image.fromarray(pixels[find_borders(pixels, Borders()).inside(*pixels.shape[:2])])
    if min(picture.size) < LEAST_SIDE:
        return None
    if (scale := _KEPT_SIZE / math.sqrt(picture.width * picture.height)) < 1:
        size = math.ceil(picture.width * scale), math.ceil(picture.height * scale)
        picture = picture.resize(size, Image.Resampling.BOX)
    return picture if max(ImageStat.Stat(picture).stddev) >= _BLANK else None


def _in_other_water(random: Generator, view: np.ndarray) -> np.ndarray:
    """Clearer, bluer or lit by a lamp, so that the weights stay safe when the water changes."""
    if random.random() < 0.7:
        tails = random.uniform(0, 0.03), random.uniform(0.98, 1)
        low, high = np.quantile(view[:, ::4, ::4], tails, (1, 2), keepdims=True).astype(np.float32)
        clear = ((view - low) / (high - low).clip(0.15)).clip(0, 1) ** random.uniform(0.8, 2)
        view = view + min(random.uniform(0, 1.5), 1) * (clear - view)
    if random.random() < 0.4:
        view = view[[0, 2, 1]] if random.random() < 0.7 else view[random.permutation(3)]
    if random.random() < 0.4:  # the water has absorbed most of the red, or of the blue
        weak = view[0 if random.random() < 0.8 else 2]
        weak -= random.uniform(0.3, 1.1) * weak.mean()
        weak[:] = np.abs(weak.clip(0) * random.uniform(0.4, 1.3) + random.normal(0, 0.01, weak.shape))
    if random.random() < 0.25:
        top, bottom, left, right = random.uniform(0.45, 1.15, 4).tolist()
        rows, columns = np.linspace(top, bottom, view.shape[1]), np.linspace(left, right, view.shape[2])
        view = view * rows[:, None] * columns
    return (view * random.uniform(0.8, 1.1)).clip(0, 1).astype(np.float32)


def view(random: Generator, picture: Image.Image, height: int, width: int) -> np.ndarray:
    """[3, H, W] in 0..1."""
    zoom = random.uniform(0.6, 1) if random.random() < 0.7 else random.uniform(0.2, 0.6)
    left, top = (random.uniform(0, side * (1 - zoom)) for side in picture.size)
    box = (
        left,
        top,
        min(left + zoom * picture.width, picture.width),
        min(top + zoom * picture.height, picture.height),
    )
    pixels = np.asarray(picture.resize((width, height), Image.Resampling.BILINEAR, box))
    result = np.moveaxis(pixels[:, :: random.choice([1, -1])], -1, 0).astype(np.float32, order="C") / 255
    return _in_other_water(random, result) if random.random() < 0.5 else result
