"""Index rules of conv3(reflect(upsample(x))) along one axis, where x has length `size`."""

import triton
import triton.language as tl

from unitfast.kernels.triton.tiles import reflect_once


@triton.jit
def neighbours(position, k, size):
    """Tap k of output `position` reads 3/4 of x[near] and 1/4 of x[far]."""
    upsampled = reflect_once(position + k - 1, 2 * size)
    near = upsampled // 2
    return near, clamp(near + 2 * (upsampled % 2) - 1, size)


@triton.jit
def clamp(i, size):
    return tl.minimum(tl.maximum(i, 0), size - 1)


@triton.jit
def share(position, k, i, size, limit):
    """The weight of x[i] under tap k of output `position`, which must lie in 0..limit. Only
    positions 2i - 2 to 2i + 3 have any."""
    near, far = neighbours(position, k, size)
    weight = tl.where(near == i, 0.75, 0.0) + tl.where(far == i, 0.25, 0.0)
    return tl.where((position >= 0) & (position < limit), weight, 0.0)


@triton.jit
def window_shares(k, i, size, limit):
    """`share` at those six positions."""
    shares = ()
    for step in tl.static_range(6):
        shares += (share(2 * i - 2 + step, k, i, size, limit),)
    return shares
