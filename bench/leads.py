"""Changes to the module that might add accuracy. `accuracy.py lead-NAME` trains one."""

import torch
import torch.nn.functional as F
from torch import nn

from unitfast import UnitModule


class Lead(UnitModule):
    """A subclass's `around` wraps both kinds of call, which return (J, losses, t, A)."""

    def predict(self, x, show=False):
        enhanced, _, *maps = self._batched(self._predict_as_loss, x)
        return (enhanced, *maps) if show else enhanced

    def loss(self, x, show=False):
        return self._batched(super().loss, x)[: None if show else 2]

    def _predict_as_loss(self, x, show):
        enhanced, *maps = super().predict(x, show)
        return enhanced, {}, *maps

    def _batched(self, call, x):
        if x.ndim == 3:
            enhanced, losses, t, light = self._batched(call, x[None])
            return enhanced[0], losses, t[0], light[0]
        bars, light = self._survey(x)
        enhanced, *rest = self.around(lambda image: call(image, True), x, bars, light)
        return torch.where(bars, x, enhanced), *rest


class BarsInWater(Lead):
    """The network sees the bars in the colour A."""

    def around(self, call, image, bars, light):
        return call(torch.where(bars, light, image))


class HazeInTraining(Lead):
    """Half of the training images get haze, and their t is held to the clear image's, times the haze's."""

    def around(self, call, image, bars, light):
        if not (self.training and torch.is_grad_enabled()):
            return call(image)
        chosen, depth, veil = torch.rand(3, len(image), 1, 1, 1, device=image.device)
        kept = torch.where(chosen < 0.5, 0.3 + 0.7 * depth, 1)
        with torch.no_grad():
            clear = self._predict_as_loss(image, True)[2]
        hazy = torch.where(bars, image, kept * image + (1 - kept) * (light + 0.3 * veil * (1 - light)))
        enhanced, losses, t, light = call(hazy)
        if losses:
            losses["loss_t"] = losses["loss_t"] + 50 * F.mse_loss(t * ~bars, kept * clear * ~bars)
        return enhanced, losses, t, light


class HazeAlone(HazeInTraining):
    """Its control: the detector gets the same hazy images, and no enhancement."""

    def around(self, call, image, bars, light):
        return super().around(lambda shown: (shown, *call(shown)[1:]), image, bars, light)


class LearnedColour(Lead):
    """An affine colour transform of J, from the image's mean and spread. It starts as the identity."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.colour = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 12))
        for weight in self.colour[-1].parameters():
            nn.init.zeros_(weight)

    def around(self, call, image, bars, light):
        enhanced, *rest = call(image)
        spread = ((image - light).abs() * ~bars).sum((2, 3)) / (~bars).sum((2, 3)).clamp(min=1)
        change = self.colour(torch.cat([4 * (light.flatten(1) - 0.5), 10 * spread], 1)).view(-1, 3, 4) / 4
        pixels = enhanced.flatten(2)
        moved = pixels + change[..., 3:] + change[..., :3] @ (pixels - light.flatten(2))
        return moved.view_as(image).clamp(0, 1), *rest


LEADS = {"bars": BarsInWater, "haze": HazeInTraining, "haze-alone": HazeAlone, "colour": LearnedColour}
