"""The paper's losses. Each norm is a mean over all elements, in float32."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def check_weight(name: str, weight: object) -> None:
    if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < math.inf:
        raise ValueError(f"{name} must be a finite number and not negative, got {weight!r}")


def discriminator_loss(real_logits: Tensor, fake_logits: Tensor) -> Tensor:
    """-log D(real) - log(1 - D(fake)): equations 1 and 2, negated."""
    return F.softplus(-real_logits).mean() + F.softplus(fake_logits).mean()


def adversarial_loss(fake_logits: Tensor) -> Tensor:
    """The generator's side, as -log D(fake), whose gradient survives a confident discriminator."""
    return F.softplus(-fake_logits).mean()


def cycle_loss(image: Tensor, rebuilt: Tensor) -> Tensor:
    """One direction of equation 3. Images are in 0..1, and CycleGAN's weight is meant for -1..1."""
    return 2 * F.l1_loss(rebuilt, image)


def _squared_errors(found: Sequence[Tensor], wanted: Sequence[Tensor]) -> list[Tensor]:
    return [F.mse_loss(x.float(), target.float()) for x, target in zip(found, wanted, strict=True)]


def perceptual_loss(features: Callable[[Tensor], Sequence[Tensor]], image: Tensor, rebuilt: Tensor) -> Tensor:
    """One direction of equation 4, summed over the feature maps."""
    return torch.stack(_squared_errors(features(rebuilt), features(image))).sum()


def guidance_loss(student: Sequence[Tensor], teacher: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Equations 7 and 8."""
    errors = _squared_errors(student, teacher)
    return torch.stack([weight * error for weight, error in zip(weights, errors, strict=True)]).sum()
