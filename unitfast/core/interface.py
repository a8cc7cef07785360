"""What the fused and the reference UnitModule share: settings, calls and weight files."""

import copy
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from importlib import resources
from typing import Any, Literal, NamedTuple, TypeVar, overload
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from unitfast.core import checkpoint, pictures
from unitfast.core.checks import check_image
from unitfast.core.pictures import Picture
from unitfast.core.recipes import DEFAULT_LOSS_WEIGHTS, PAPER_LOSS_WEIGHTS, PAPER_RECIPE
from unitfast.core.settings import DOWNSCALES, check_loss_weights, checked_setting
from unitfast.core.steady import Steady

PIXEL_LOSSES = ("t", "sp", "tv", "cc")

Losses = dict[str, Tensor]
Self = TypeVar("Self", bound="UnitInterface")


class Outputs(NamedTuple):
    enhanced: Tensor
    transmission: Tensor | None  # this and the next may be left out unless asked for
    background: Tensor | None  # [N, 3, 1, 1]
    losses: Losses  # unweighted, under the keys of `loss_weights`


# For each module, twins that share its layers and differ in `downscale`.
_twins: "WeakKeyDictionary[UnitInterface, dict[int, Any]]" = WeakKeyDictionary()


class UnitInterface(nn.Module, ABC):
    downscale = 1  # for modules that were pickled without it
    # If set, `enhance` picks the factor that brings sqrt(H * W) nearest to this.
    # Assigning `downscale` unsets it.
    working_size: int | None = None

    def __init__(
        self,
        stem_channels: Sequence[int],
        large_kernels: Sequence[int],
        alpha: float,
        t_min: float,
        loss_weights: Mapping[str, float] | None,
        pad_value: float | None,
        check_range: bool,
        backend: str,
        downscale: int,
    ) -> None:
        super().__init__()
        self.stem_channels = stem_channels
        self.large_kernels = large_kernels
        self.alpha = alpha
        self.t_min = t_min
        self.loss_weights = loss_weights or {}
        self.pad_value = pad_value
        self.check_range = check_range
        self.backend = backend
        self.downscale = downscale

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, checked_setting(name, value))
        if name == "downscale":
            self.working_size = None

    @property
    def loss_weights(self) -> dict[str, float]:
        """Change items in place, or assign a mapping: the losses it omits get their defaults."""
        return self._loss_weights

    @loss_weights.setter
    def loss_weights(self, weights: Mapping[str, float]) -> None:
        check_loss_weights(weights)
        self._loss_weights = DEFAULT_LOSS_WEIGHTS | {name: float(value) for name, value in weights.items()}

    @abstractmethod
    def _run(self, image: Tensor, losses: Sequence[str], show: bool) -> Outputs:
        """Enhances a batch and computes at least the named losses."""

    @abstractmethod
    def active_backend(self, device: torch.device | str | None = None) -> str:
        """Names the code that runs on `device` (by default the parameters'), such as "cpu-avx2"."""

    def _call(self, image: Tensor, losses: Sequence[str], show: bool) -> tuple[Tensor, Losses, Any, Any]:
        check_image(image)
        out = self._run(image if image.ndim == 4 else image[None], losses, show)
        maps = [out.enhanced, out.transmission, out.background]
        if image.ndim == 3:
            maps = [None if tensor is None else tensor.squeeze(0) for tensor in maps]
        enhanced, transmission, background = maps
        assert enhanced is not None
        weighted = {f"loss_{name}": self.loss_weights[name] * out.losses[name] for name in losses}
        return enhanced, weighted, transmission, background

    def _calls_are_own(self) -> bool:
        """`predict` and `loss` go through `__call__`, so that hooks fire. If one of the three is overridden
        it may call another, so then `forward` calls them instead."""
        kind, base = type(self), UnitInterface
        return (
            kind.forward is base.forward
            and kind.predict is base.predict
            and kind.loss is base.loss
            and not ("forward" in self.__dict__ or "predict" in self.__dict__ or "loss" in self.__dict__)
        )

    def _predict(self, x: Tensor, show: bool) -> Any:
        enhanced, _, transmission, background = self._call(x, (), show)
        return (enhanced, transmission, background) if show else enhanced

    def _loss(self, x: Tensor, show: bool) -> Any:
        check_loss_weights(self.loss_weights)
        result = self._call(x, [name for name, weight in self.loss_weights.items() if weight], show)
        return result if show else result[:2]

    def forward(self, x: Tensor, training: bool = False, *, show: bool = False) -> Any:
        """`predict(x)`, or with `training=True`, `loss(x)`. `self.training` changes nothing."""
        if self._calls_are_own():
            return self._loss(x, show) if training else self._predict(x, show)
        call: Any = self.loss if training else self.predict
        return call(x, show=True) if show else call(x)

    @overload
    def predict(self, x: Tensor, show: Literal[False] = False) -> Tensor: ...
    @overload
    def predict(self, x: Tensor, show: Literal[True]) -> tuple[Tensor, Tensor, Tensor]: ...
    def predict(self, x: Tensor, show: bool = False) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        """The enhanced image J, or with `show`, (J, transmission t, background light A)."""
        return self(x, show=show) if self._calls_are_own() else self._predict(x, show)

    @overload
    def loss(self, x: Tensor, show: Literal[False] = False) -> tuple[Tensor, Losses]: ...
    @overload
    def loss(self, x: Tensor, show: Literal[True]) -> tuple[Tensor, Losses, Tensor, Tensor]: ...
    def loss(
        self, x: Tensor, show: bool = False
    ) -> tuple[Tensor, Losses] | tuple[Tensor, Losses, Tensor, Tensor]:
        """(J, weighted losses), or with `show`, (J, losses, t, A). Losses weighted 0 are left out."""
        return self(x, training=True, show=show) if self._calls_are_own() else self._loss(x, show)

    @abstractmethod
    def _enhance_into(
        self, image: Tensor, out: Tensor, transmission: Tensor | None = None, grade: Tensor | None = None
    ) -> None:
        """All are uint8 [N, 3, H, W] with any strides, but `grade`, which `reference.graded` takes."""

    @abstractmethod
    def _survey(self, image: Tensor) -> tuple[Tensor | None, Tensor]:
        """The letterbox bars, and A."""

    def _new_frame(self, shape: tuple[int, ...]) -> np.ndarray:
        """uint8 memory for a result, of which a video needs one after another."""
        return np.empty(shape, np.uint8)

    def downscale_for(self, height: int, width: int) -> int:
        """The factor that `enhance` uses on a picture of this size."""
        if self.working_size is None:
            return self.downscale
        ideal = math.sqrt(height * width) / self.working_size
        return min(DOWNSCALES, key=lambda factor: max(factor / ideal, ideal / factor))

    def _sized_for(self: Self, height: int, width: int) -> Self:
        return self._with_downscale(self.downscale_for(height, width))

    def _with_downscale(self: Self, factor: int) -> Self:
        """The module is not changed itself, since other threads may be using it."""
        if factor == self.downscale:
            return self
        twins = _twins.setdefault(self, {})
        if factor not in twins:  # kept, since the kernels inspect each new module's layers
            twins[factor] = copy.copy(self)
        twins[factor].__dict__ = self.__dict__ | {"downscale": factor}
        return twins[factor]

    @torch.no_grad()
    def enhance(
        self,
        picture: Picture,
        channel_order: str = "rgb",
        compare: bool = False,
        *,
        colour: bool = False,
        strength: float = 1.0,
        steady: Steady | None = None,
    ) -> Picture:
        """Enhances a PIL image, or a uint8 or uint16 array of shape [H, W, 3] or [N, H, W, 3], into another.

        Black, grey or white bars along the edges are left as they are.

        Args:
            channel_order: An array's: "rgb", or "bgr" for OpenCV's.
            compare: The result is three times as wide: the input, t and the enhanced picture.
            colour: Also remove the water's colour cast. This is for people, not for a detector.
            strength: From 0, which gives the input, to 2, which adds twice the contrast that 1 does.
            steady: One `unitfast.Steady()` for all the frames of a video. A batch is then frames in order.
        """
        if not isinstance(colour, Hashable) or colour not in (True, False):
            raise ValueError(f"colour must be True or False, got {colour!r}")
        if not isinstance(steady, Steady | None):
            raise TypeError(f"steady must be a unitfast.Steady() that lasts for the video, got {steady!r}")
        look = pictures.Look(compare, colour, pictures.checked_strength(strength), steady)
        return pictures.enhance(self, picture, checkpoint.checked_order(channel_order), look)

    def config(self) -> dict[str, Any]:
        """The constructor arguments that a weight file stores."""
        return {name: getattr(self, name) for name in checkpoint.CONFIG_KEYS}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.config().items())

    def save_checkpoint(self, path: str | os.PathLike[str], channel_order: str = "rgb") -> None:
        """Writes a safetensors file. `channel_order` is that of the images this module takes."""
        checkpoint.write(path, self.state_dict(), self.config(), channel_order, self.working_size)

    @classmethod
    def from_checkpoint(
        cls: type[Self],
        path: str | os.PathLike[str] | Mapping[str, Any],
        channel_order: str | None = None,
        **overrides: Any,
    ) -> Self:
        """A module for RGB images, from our weight file, an official or YOLO checkpoint or a state dict.

        `channel_order` ("rgb" or "bgr") is what the weights were trained on; a bare state dict
        needs it. Other keywords override the constructor's arguments.
        """
        state, config, layers = checkpoint.read(path, channel_order)
        working_size = config.pop("working_size", None)
        with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random stream alone
            module = cls(**(config | overrides))
        checkpoint.load_into(module, state, layers)
        if "downscale" not in overrides:
            module.working_size = working_size
        return module

    @classmethod
    def paper(cls: type[Self], **overrides: Any) -> Self:
        """A new module with the paper's start and loss weights."""
        overrides["loss_weights"] = PAPER_LOSS_WEIGHTS | dict(overrides.get("loss_weights") or {})
        return cls(**(PAPER_RECIPE | overrides))

    @classmethod
    def pretrained(cls: type[Self], **overrides: Any) -> Self:
        """The shipped weights, for RGB images."""
        with resources.as_file(resources.files("unitfast") / "weights" / "uodd.safetensors") as path:
            return cls.from_checkpoint(path, **overrides)
