"""Each public operator, forward plus backward, against the reference in each stock form."""

from math import prod

import pytest
from limits import convolution_of, traffic_of
from workloads import TORCH_FORMS, depthwise_step, inversion_step, losses_step

IMAGES, FEATURES = (4, 3, 640, 640), (4, 32, 160, 160)
BATCH_BYTES = 4 * prod(IMAGES)

pytestmark = pytest.mark.parametrize("variant", ["ours", "limit", *TORCH_FORMS])


def test_inversion(measure, variant):
    """Reads five batches and writes three."""
    work = traffic_of(8 * BATCH_BYTES) if variant == "limit" else inversion_step(variant, IMAGES)
    measure("inversion 4x3x640x640", work, seconds=1.5)


def test_losses(measure, variant):
    """Reads eight batches and writes four."""
    work = traffic_of(12 * BATCH_BYTES) if variant == "limit" else losses_step(variant, IMAGES)
    measure("losses 4x3x640x640", work, seconds=1.5)


def test_depthwise(measure, variant):
    work = (
        convolution_of(3 * 81 * prod(FEATURES))
        if variant == "limit"
        else depthwise_step(variant, FEATURES, 9)
    )
    measure("depthwise 9x9 4x32x160x160", work, seconds=1.5)
