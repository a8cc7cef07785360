"""No-reference quality scores for underwater images. docs/metrics.md gives the definitions.

Each takes RGB [N, 3, H, W] or [3, H, W], uint8 or floating point in 0..1, and gives float64 [N] or [].
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from unitfast.checks import as_bytes, check_image, check_range

BLOCK = 10
_XYZ_FROM_RGB = [
    [0.412453, 0.357580, 0.180423],
    [0.212671, 0.715160, 0.072169],
    [0.019334, 0.119193, 0.950227],
]


def _levels(image: Tensor) -> Tensor:
    """As a file would hold it: UISM's logarithms would blow up the rounding noise of floats."""
    check_image(image)
    if image.is_floating_point() and image.numel():
        if not image.isfinite().all():
            raise ValueError("image holds NaN or infinite values")
        check_range(image.min().item(), image.max().item())
    return as_bytes(image)


def _block_extremes(x: Tensor) -> tuple[Tensor, Tensor]:
    """Of [..., C, H, W], over each whole block and all channels, as [..., blocks]."""
    blocks = x.unfold(-2, BLOCK, BLOCK).unfold(-2, BLOCK, BLOCK)
    return blocks.amin((-5, -2, -1)).flatten(-2).double(), blocks.amax((-5, -2, -1)).flatten(-2).double()


def _colourfulness(levels: Tensor) -> Tensor:
    red, green, blue = levels.flatten(-2).float().unbind(-2)
    opponents = torch.stack([red - green, (red + green) / 2 - blue], -2).sort().values.double()
    count = opponents.shape[-1]
    means = opponents[..., -(-count // 10) : count - count // 10].mean(-1)
    variances = (opponents - means[..., None]).square_().mean(-1)
    return -0.0268 * means.norm(dim=-1) + 0.1586 * variances.sum(-1).sqrt()


def _sharpness(channel: Tensor) -> Tensor:
    """The EME of one channel, [..., 1, H, W]."""
    x = F.pad(channel.float(), [1, 1, 1, 1], mode="replicate")
    down, across = x[..., 2:, :] - x[..., :-2, :], x[..., 2:] - x[..., :-2]
    down = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]
    across = across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]
    lowest, highest = _block_extremes((down.square() + across.square()).double().sqrt_().mul_(channel))
    return 2 * torch.where(lowest > 0, highest / lowest, 1).log().mean(-1)


def _contrast(levels: Tensor) -> Tensor:
    lowest, highest = _block_extremes(levels)
    michelson = (highest - lowest) / (highest + lowest).clamp(min=1)
    return -torch.xlogy(michelson, michelson).mean(-1)


def uiqm(image: Tensor, blue_weight: float = 0.114) -> Tensor:
    """The underwater image quality measure. FUnIE-GAN's code has `blue_weight=0.144`."""
    levels = _levels(image)
    if min(levels.shape[-2:]) < BLOCK:
        raise ValueError(
            f"UIQM needs at least {BLOCK}x{BLOCK} pixels, got {levels.shape[-1]}x{levels.shape[-2]}"
        )
    red, green, blue = map(_sharpness, levels.split(1, -3))
    sharpness = 0.299 * red + 0.587 * green + blue_weight * blue
    return 0.0282 * _colourfulness(levels) + 0.2953 * sharpness + 3.5753 * _contrast(levels)


def _lightness_and_chroma(levels: Tensor) -> tuple[Tensor, Tensor]:
    """[..., pixels], from CIELAB on its 8-bit scale divided by 255."""
    encoded = torch.arange(256, dtype=torch.float64, device=levels.device) / 255
    linear = torch.where(encoded > 0.04045, ((encoded + 0.055) / 1.055) ** 2.4, encoded / 12.92)
    matrix = encoded.new_tensor(_XYZ_FROM_RGB)
    xyz = matrix / matrix.sum(1, keepdim=True) @ linear[levels.flatten(-2).int()]  # white is (1, 1, 1)
    x, y, z = torch.where(xyz > (6 / 29) ** 3, xyz ** (1 / 3), xyz * (29 / 6) ** 2 / 3 + 4 / 29).unbind(-2)
    return 1.16 * y - 0.16, torch.hypot(500 * (x - y) + 128, 200 * (y - z) + 128) / 255


def uciqe(image: Tensor) -> Tensor:
    """The underwater colour image quality evaluation, on the scale where photos score about 0.5."""
    lightness, chroma = _lightness_and_chroma(_levels(image))
    spread = (1 - (chroma.mean(-1, keepdim=True) / chroma).square()).abs().mean(-1).sqrt()
    count = lightness.shape[-1]
    darkest, brightest = (
        lightness.kthvalue(rank).values for rank in (count // 100 + 1, count - count // 100)
    )
    saturation = (chroma / chroma.hypot(lightness)).mean(-1)
    return 0.4680 * spread + 0.2745 * (brightest - darkest) + 0.2576 * saturation
