"""UCRT with all three shifts on, against arithmetic on a widened HSV image, which is the official way."""

from functools import partial

import numpy as np
import pytest

import unitfast

cv2 = pytest.importorskip("cv2")

SIZE = 640


def arithmetic(pixels):
    hsv = cv2.cvtColor(pixels, cv2.COLOR_BGR2HSV).astype(np.int16)
    hue, saturation, value = np.moveaxis(hsv, -1, 0)
    hue[:] = (hue + int(unitfast.ucrt.limit_hue_shift(3, hue.mean()))) % 180
    for channel in (saturation, value):
        channel[:] = (channel + 20).clip(0, 255)
    return cv2.cvtColor(hsv.astype(np.uint8), cv2.COLOR_HSV2BGR)


def conversions(pixels):
    return cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_BGR2HSV), cv2.COLOR_HSV2BGR)


@pytest.mark.parametrize("variant", ["ours", "arithmetic", "limit"])
def test_ucrt(measure, variant):
    pixels = np.random.default_rng(0).integers((90, 60, 0), (220, 200, 80), (SIZE, SIZE, 3)).astype(np.uint8)
    ours = unitfast.UCRT(1, 1, 1, channel_order="bgr", seed=0)
    np.testing.assert_array_equal(arithmetic(pixels), unitfast.ucrt.shift_colours(pixels, (3, 20, 20), "bgr"))
    work = {"ours": ours, "arithmetic": arithmetic, "limit": conversions}[variant]
    measure(f"UCRT {SIZE}x{SIZE}", partial(work, pixels), 200)
