"""A block's shortcut: the sum of its input and its branch, with the moments of that sum."""

import triton.language as tl

from unitfast.kernels.stages import Activation, Gradient
from unitfast.kernels.triton import norm
from unitfast.kernels.triton.launch import Launcher, Size, Stride, grid_for, kernel
from unitfast.kernels.triton.tiles import sample_index, tile_pixels

_TILE = 64


@kernel
def residual_fwd(x, branch, out, sums, area: Size, C: tl.constexpr, P: tl.constexpr):
    inputs = norm.open_activation(x, sample_index(), 1, area, C)
    changes = norm.open_activation(branch, sample_index(), 1, area, C)
    moments = norm.no_sums(out, C)
    tile = tl.program_id(1)
    while tile * P < area:
        pixel, valid = tile_pixels(tile, area, P)
        total = norm.read_activated(inputs, pixel) + norm.read_activated(changes, pixel)
        moments = norm.write_activation(out, area, pixel, valid, total, moments)
        tile += tl.num_programs(1)
    norm.finish_activation(out, sums, moments, area)


@kernel
def residual_bwd(dsum, dbranch, sums, row: Stride, area: Size, C: tl.constexpr, P: tl.constexpr):
    gradients = norm.open_gradient(dsum, sample_index(), 1, area, C)
    changes = norm.open_activation(dbranch.of, sample_index(), 1, area, C)
    own = norm.no_sums(dbranch.of, C)
    tile = tl.program_id(1)
    while tile * P < area:
        pixel, valid = tile_pixels(tile, area, P)
        g = norm.read_gradient(gradients, pixel)
        own = norm.write_gradient(dbranch, area, pixel, valid, g, norm.read_raw(changes, pixel), own)
        tile += tl.num_programs(1)
    norm.finish_gradient(dbranch, row, sums, own, area)


def residual(run: Launcher, x: Activation, branch: Activation, out: Activation) -> None:
    samples, height, width, channels = norm.sizes(x)
    grid = grid_for(samples, height * width, _TILE)
    run.launch(
        residual_fwd,
        grid,
        x,
        branch,
        out,
        run.sums(grid, x.stats, channels),
        height * width,
        C=channels,
        P=_TILE,
    )


def residual_backward(run: Launcher, dsum: Gradient, dbranch: Gradient) -> None:
    samples, height, width, channels = norm.sizes(dsum.of)
    grid = grid_for(samples, height * width, _TILE)
    arguments = (
        dsum,
        dbranch,
        run.sums(grid, dsum.correction, channels),
        dbranch.dgamma.stride(0),
        height * width,
    )
    run.launch(residual_bwd, grid, *arguments, C=channels, P=_TILE)
