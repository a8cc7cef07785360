"""The module and the operators away from the headline sizes, against the reference in eager mode."""

from contextlib import nullcontext
from functools import partial
from math import prod

import pytest
import torch
from workloads import (
    EAGER_FORMS,
    channels_last,
    depthwise_step,
    inference,
    inversion_step,
    losses_step,
    module_and_image,
    training_step,
)

VARIANTS = ["ours", *EAGER_FORMS]
EVERYDAY = [(1, 128, 128), (1, 333, 517), (4, 640, 640), (1, 1080, 1920)]  # also run on the default allocator
SIZES = [(1, 64, 64), (32, 64, 64), (1, 131, 157), (32, 128, 128), (8, 256, 256), (1, 2160, 3840)]
MOST_TRAINED_PIXELS = 2.1e6  # the reference saves 12 GB for a 4K frame
SETTINGS = {
    "16 channels": {"stem_channels": (16, 16)},
    "64 channels": {"stem_channels": (64, 64)},
    "64 then 16 channels": {"stem_channels": (64, 16)},
    **{f"kernels of {size}": {"large_kernels": (size, size)} for size in (3, 5, 7, 11, 13)},
}
INPUTS = {"uint8": lambda image: (255 * image).byte(), "channels-last input": channels_last}


def name(shape):
    return "x".join(map(str, shape))


@pytest.fixture
def compare(take_turns):
    def run(group, shape, work_of, variants=VARIANTS):
        rounds = 3 if prod(shape) > 1e6 else 9
        take_turns(group, {variant: work_of(variant) for variant in variants}, rounds, seconds=0.1)

    return run


@pytest.mark.parametrize("kind", [inference, training_step])
@pytest.mark.parametrize(
    ("shape", "change"),
    [
        *(pytest.param(shape, "", id=f"everyday {name(shape)}") for shape in EVERYDAY),
        *((shape, "") for shape in SIZES),
        ((1, 128, 128), "one thread"),
        *(((1, 300, 400), change) for change in ("", "one thread", "autocast", *SETTINGS, *INPUTS)),
    ],
)
def test_module(compare, shape, change, kind):
    image = INPUTS.get(change, torch.clone)(torch.rand(shape[0], 3, *shape[1:]))
    alone = kind is training_step and prod(shape) > MOST_TRAINED_PIXELS
    if change == "one thread":
        torch.set_num_threads(1)
    context = partial(torch.autocast, "cpu", torch.bfloat16) if change == "autocast" else nullcontext
    compare(
        f"{kind.__name__.replace('_', ' ')} {name(shape)} {change}".strip(),
        shape,
        lambda variant: kind(*module_and_image(variant, image, **SETTINGS.get(change, {})), context),
        ["ours"] if alone else VARIANTS,
    )


@pytest.mark.parametrize("step", [inversion_step, losses_step])
@pytest.mark.parametrize("shape", [(1, 3, 64, 64), (32, 3, 64, 64), (2, 3, 333, 517), (1, 3, 2160, 3840)])
def test_pixel_operators(compare, step, shape):
    compare(
        f"{step.__name__.removesuffix('_step')} {name(shape)}", shape, lambda variant: step(variant, shape)
    )


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((1, 32, 16, 16), 9),
        ((1, 32, 32, 32), 3),
        ((8, 256, 20, 20), 3),
        ((8, 512, 7, 7), 3),
        ((2, 3, 333, 517), 3),
        ((2, 20, 99, 77), 5),
        ((4, 64, 80, 80), 13),
        ((1, 32, 540, 960), 7),
    ],
)
def test_depthwise(compare, shape, size):
    compare(
        f"depthwise {size}x{size} {name(shape)}", shape, lambda variant: depthwise_step(variant, shape, size)
    )
