"""The background light A: each channel's mean, letterbox bars left out."""

import triton.language as tl
from torch import Tensor

from unitfast.kernels.triton import pixels
from unitfast.kernels.triton.launch import Launcher, Planes, Size, Stride, grid_for, kernel, planes
from unitfast.kernels.triton.pixels import PIXEL_TILE
from unitfast.kernels.triton.tiles import is_last, publish, published, sample_index, tile_pixels, totals


@kernel
def background_fwd(
    data: Planes, sn: Stride, sc: Stride, sy: Stride, sx: Stride, light, survey, sums,
    height: Size, width: Size, PAD: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    exact: tl.constexpr = light.dtype.element_ty
    image = pixels.open_planes(data, sn, sc, sy, sx)
    total, count = tl.zeros([4, P], exact), tl.zeros([4, P], exact)
    # Both are maxima: of the values, and of their negatives.
    high, low = tl.full([4, P], -float("inf"), exact), tl.full([4, P], -float("inf"), exact)
    tile = tl.program_id(1)
    while tile * P < height * width:
        pixel, valid = tile_pixels(tile, height * width, P)
        value = pixels.read(image, pixel // width, pixel % width, exact)
        content = valid[None, :]
        if PAD is not None:
            content = content & ~pixels.is_bar(value, PAD)
        total += tl.where(content, value, 0.0)
        count += content.to(exact)
        finite = tl.abs(value) < float("inf")
        high = tl.where(finite & (value > high), value, high)
        low = tl.where(finite & (-value > low), -value, low)
        tile += tl.num_programs(1)
    publish(sums, 0, tl.sum(total, 1), tl.sum(count, 1), 4)
    publish(sums, 2, tl.max(high, 1), tl.max(low, 1), 4)
    if is_last(sums):
        colour, content_pixels = totals(sums, 0, 4, 4)
        mean = colour / tl.where(content_pixels > 0, content_pixels, 1.0)
        if PAD is not None:
            mean = tl.where(content_pixels > 0, mean, PAD)
        pixels.store_colours(light, 3 * sample_index(), mean)
        highest, lowest = tl.max(high), tl.max(low)
        program = 0
        while program < tl.num_programs(1):
            highs, lows = published(sums, 2, program, -float("inf"), 4, 4)
            highest, lowest = tl.maximum(highest, tl.max(highs)), tl.maximum(lowest, tl.max(lows))
            program += highs.shape[0]
        lane = tl.arange(0, 4)
        found = tl.where(lane == 0, content_pixels.to(exact), tl.where(lane == 1, -lowest, highest))
        pixels.store_colours(survey, 3 * sample_index(), found)


@kernel
def background_bwd(
    data: Planes, sn: Stride, sc: Stride, sy: Stride, sx: Stride, survey, dlight, dimage,
    height: Size, width: Size, PAD: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    exact: tl.constexpr = dlight.dtype.element_ty
    out = pixels.open_dense(dimage, sample_index(), height, width)
    portion = pixels.load_colours(dlight, 3) / tl.maximum(tl.load(survey + 3 * sample_index()), 1)
    tile = tl.program_id(1)
    while tile * P < height * width:
        pixel, valid = tile_pixels(tile, height * width, P)
        y, x = pixel // width, pixel % width
        gain = portion[:, None]
        if PAD is not None:
            image = pixels.read(pixels.open_planes(data, sn, sc, sy, sx), y, x, exact)
            gain = tl.where(pixels.is_bar(image, PAD), 0.0, gain)
        pixels.write(out, y, x, valid, pixels.read(out, y, x, exact) + gain)
        tile += tl.num_programs(1)


def pixel_grid(image: Tensor) -> tuple[int, int]:
    return grid_for(len(image), image.shape[2] * image.shape[3], PIXEL_TILE)


def background(run: Launcher, image: Tensor, pad_value: float | None, light: Tensor, survey: Tensor) -> None:
    grid = pixel_grid(image)
    sums = run.sums(grid, light, 4, slots=4)
    run.launch(
        background_fwd,
        grid,
        *planes(image),
        light,
        survey,
        sums,
        *image.shape[2:],
        PAD=pad_value,
        P=PIXEL_TILE,
    )


def background_backward(
    run: Launcher, image: Tensor, pad_value: float | None, survey: Tensor, dlight: Tensor, dimage: Tensor
) -> None:
    arguments = (*planes(image), survey, dlight, dimage, *image.shape[2:])
    run.launch(background_bwd, pixel_grid(image), *arguments, PAD=pad_value, P=PIXEL_TILE)
