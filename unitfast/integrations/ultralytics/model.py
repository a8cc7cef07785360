"""ultralytics' models with a UnitModule in front.

Checkpoints pickle these classes by this path, so they and their attributes are a stored format.
"""

import sys
from copy import deepcopy
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from ultralytics.nn import tasks
from ultralytics.nn.modules import Detect
from ultralytics.nn.tasks import BaseModel, DetectionModel, yaml_model_load
from ultralytics.utils.torch_utils import copy_attr

from unitfast import UnitModule, reference
from unitfast.core.recipes import DEFAULT_LOSS_WEIGHTS
from unitfast.integrations.ultralytics.trust import restricted

GREY = 114 / 255
# Warm-up, autobatch and FLOP counting feed uninitialised memory, hence no range check.
# docs/accuracy.md has the reason for the downscale.
MODULE_SETTINGS: dict[str, Any] = {"pad_value": GREY, "check_range": False, "downscale": 4}
PAPER_BATCH = 8  # the paper's YOLOs add the module's losses once to a detection loss summed over 8 images
LOGGED = (*(f"loss_{name}" for name in DEFAULT_LOSS_WEIGHTS), "mean_t", "clipped")
SAMPLING_STRIDE = 3  # for mean_t and clipped; odd, so that it meets every phase of the upsampling

_MARKER = ": train this model with "


def mark_enhancer(model: Any, enhancer: str, route: str) -> None:
    """A stock trainer rebuilds a model from its `yaml`, which would lose the enhancer. It cannot build the
    layer added here, and stops with the layer's name as its error."""
    model.yaml["backbone"] = [[-1, 1, f"{enhancer}{_MARKER}{route}", []], *model.yaml["backbone"]]


def detector_yaml(cfg: Any) -> dict[str, Any]:
    """The description of the detector alone, from a .yaml file or any model's `yaml`."""
    description = deepcopy(cfg) if isinstance(cfg, dict) else yaml_model_load(cfg)
    description["backbone"] = [layer for layer in description["backbone"] if _MARKER not in layer[2]]
    return description


def module_of(model: Any) -> UnitModule | None:
    return getattr(model, "unit_module", None)


def generator_of(model: Any) -> nn.Module | None:
    """The CycleGAN generator of a BG-YOLO cascade."""
    return getattr(model, "generator", None)


def enhancer_of(model: Any) -> nn.Module | None:
    return module_of(model) or generator_of(model)


def on_layers_of(model: Any, kind: Any) -> Any:
    """A new `kind` of model that shares the detector's layers of `model`, and has its settings."""
    description = detector_yaml(model.yaml)
    with restricted(), torch.random.fork_rng(devices=[]):
        twin = kind(description, description.get("channels", 3), verbose=False)
    twin.model = model.model
    copy_attr(twin, model, exclude=("yaml",))
    return twin


def detector_of(model: Any) -> Any:
    """The detector of a model with an enhancer, as a stock model on the same layers."""
    stock = (kind for kind in type(model).__mro__ if kind.__module__ == tasks.__name__)
    return on_layers_of(model, next(stock))


class EnhancedModel(BaseModel):
    """A detector behind an enhancer, whose weights suit no other input."""

    def float(self) -> Any:
        # ultralytics' `load` copies the tensors that both models have, and offers the source no hook.
        # This is the first thing that it calls on it.
        caller = sys._getframe(1)
        target = caller.f_locals["self"] if caller.f_code is BaseModel.load.__code__ else self
        if type(enhancer_of(target)) is not type(enhancer_of(self)):
            raise ValueError(
                "loading these weights into this model would lose the enhancer that their detector was "
                "trained behind. Use `YOLO(weights)` from unitfast.integrations.ultralytics, or load "
                "its `detector_of(YOLO(weights).model)` for the detector alone"
            )
        return super().float()


@torch.no_grad()
def _statistics(image: Tensor, transmission: Tensor, background: Tensor) -> Tensor:
    """Mean t and the share of values that the clamp changed, outside the bars.

    Of a batch's first image, since finding the bars in stock operators costs as much as a downscaled module.
    """
    image, transmission, background = image[:1], transmission[:1], background[:1]
    maps = (image, transmission, reference.find_bars(image, GREY))
    image, transmission, bars = (x[..., ::SAMPLING_STRIDE, ::SAMPLING_STRIDE] for x in maps)
    image, transmission, content = image.float(), transmission.float(), ~bars
    unclamped = reference.koschmieder_inverse(image, transmission, background)
    sums = [(transmission * content).sum(), (((unclamped < 0) | (unclamped > 1)) & content).sum()]
    return torch.stack(sums) / (3 * content.sum()).clamp(min=1)


class UnitModel(EnhancedModel):
    """The module's part in a model of any task. The task's stock model is a subclass's second base."""

    module_settings: ClassVar[dict[str, Any]] = MODULE_SETTINGS
    sums_over_batch = True  # whether the task's own loss does

    def __init__(
        self,
        cfg: Any = "yolo26n.yaml",
        ch: int = 3,
        nc: int | None = None,
        verbose: bool = True,
        summary: bool = True,
    ) -> None:
        """`verbose` prints the layers, and then the summary unless the caller will change the module."""
        if ch != 3:
            raise ValueError(f"UnitModule takes RGB images, but the data has {ch} channels")
        super().__init__(detector_yaml(cfg), ch, nc, verbose=verbose)
        mark_enhancer(self, "UnitModule", "`from unitfast.integrations.ultralytics import YOLO`")
        self.unit_module = UnitModule(**self.module_settings)
        self.info(verbose=verbose and summary)

    def info(self, *args: Any, **kwargs: Any) -> Any:
        """The base constructor's call would leave out the module's parameters and FLOPs."""
        return None if module_of(self) is None else super().info(*args, **kwargs)

    def load(self, weights: Any, verbose: bool = True) -> None:
        source = (weights.get("ema") or weights["model"]) if isinstance(weights, dict) else weights
        if (module := module_of(source)) is not None:  # with its sizes and settings
            device = next(self.parameters()).device
            self.unit_module = deepcopy(module).to(device, torch.float32).requires_grad_()
        super().load(weights, verbose)

    def _enhance_with_losses(self, image: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        enhanced, weighted, transmission, background = self.unit_module.loss(image, show=True)
        weights = self.unit_module.loss_weights
        zero = background.new_zeros(())
        losses = torch.stack([weighted.get(f"loss_{name}", zero) for name in DEFAULT_LOSS_WEIGHTS])
        unweighted = [
            loss / (weights[name] or 1)
            for name, loss in zip(DEFAULT_LOSS_WEIGHTS, losses.detach(), strict=True)
        ]
        logged = torch.cat([torch.stack(unweighted), _statistics(image, transmission, background)])
        return enhanced, {"unit_losses": losses, "unit_logged": logged}

    def predict(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if module_of(self) is None:  # the base constructor measures strides
            return super().predict(x, *args, **kwargs)
        if not self.training or any(args[1:]) or kwargs.get("augment") or kwargs.get("embed"):
            return super().predict(self.unit_module.predict(x), *args, **kwargs)
        # The losses travel with the predictions, since `compile` and distillation call `loss` afterwards.
        enhanced, extras = self._enhance_with_losses(x)
        preds = super().predict(enhanced, *args, **kwargs)
        return (preds if isinstance(preds, dict) else {"unit_wrapped": preds}) | extras

    def _predictions(self, batch: dict[str, Any]) -> Any:
        return self.forward(batch["img"])

    def loss(self, batch: dict[str, Any], preds: Any = None) -> tuple[Tensor, dict[str, Tensor]]:
        """(The task's losses, then the module's five, reduced over the batch alike; the logged values)."""
        image = batch["img"]
        preds = self._predictions(batch) if preds is None else preds
        carried = isinstance(preds, dict) and "unit_losses" in preds  # not in validation
        extras = preds if carried else self._enhance_with_losses(image)[1]
        own, logged = super().loss(batch, extras.get("unit_wrapped", preds))
        scale = len(image) / PAPER_BATCH if self.sums_over_batch else 1
        total = torch.cat([own.reshape(-1), extras["unit_losses"] * scale])
        return total, logged | dict(zip(LOGGED, extras["unit_logged"], strict=True))


class UnitDetectionModel(UnitModel, DetectionModel):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not isinstance(self.model[-1], Detect):
            raise ValueError(f"this class needs YOLO's Detect head, not {type(self.model[-1]).__name__}")


class UnitSegmentationModel(UnitModel, tasks.SegmentationModel):
    pass


class UnitOBBModel(UnitModel, tasks.OBBModel):
    pass


class UnitPoseModel(UnitModel, tasks.PoseModel):
    pass


class UnitClassificationModel(UnitModel, tasks.ClassificationModel):
    # Its images are cropped, and have no bars.
    module_settings: ClassVar[dict[str, Any]] = MODULE_SETTINGS | {"pad_value": None}
    sums_over_batch = False


class UnitRTDETRModel(UnitModel, tasks.RTDETRDetectionModel):
    sums_over_batch = False

    def _predictions(self, batch: dict[str, Any]) -> Any:
        """Its decoder learns to denoise the true boxes."""
        image, owners = batch["img"], batch["batch_idx"].view(-1).long()
        targets = {"cls": batch["cls"].view(-1).long(), "bboxes": batch["bboxes"], "batch_idx": owners}
        targets = {name: tensor.to(image.device) for name, tensor in targets.items()}
        return self.predict(
            image, batch=targets | {"gt_groups": owners.bincount(minlength=len(image)).tolist()}
        )


# For restricted loading, which allows torch's and ultralytics' own layers already.
_LAYERS = [
    item for item in vars(reference).values() if isinstance(item, type) and issubclass(item, nn.Module)
]
torch.serialization.add_safe_globals([*UnitModel.__subclasses__(), UnitModule, *_LAYERS])
