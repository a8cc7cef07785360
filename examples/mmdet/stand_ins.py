"""Stand-ins from torch and torchvision for the compiled operators that mmcv-lite lacks."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from typing import Any, NoReturn

import torch
from torch import Tensor
from torchvision import ops

Pair = int | tuple[int, int]


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes = boxes.float()
    if offset:  # a box's last row and column count toward its area
        boxes = boxes + boxes.new_tensor([0, 0, offset, offset])
    return ops.nms(boxes, scores.float(), iou_threshold)


def roi_align(
    features: Tensor,
    rois: Tensor,
    output_size: Pair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    if pool_mode != "avg":
        raise NotImplementedError(f"RoIAlign with pool_mode={pool_mode!r} needs mmcv's compiled operators")
    return ops.roi_align(features, rois, output_size, spatial_scale, sampling_ratio, aligned)


def deform_conv2d(
    features: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    deform_groups: int = 1,
    bias: bool = False,
    im2col_step: int = 32,
) -> Tensor:
    """torchvision reads both group counts from the shapes, and mmcv allows no bias."""
    features, weight = features.type_as(offset), weight.type_as(offset)
    return ops.deform_conv2d(features, offset, weight, None, stride, padding, dilation)


def sigmoid_focal_loss(
    logits: Tensor,
    labels: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Logits are [N, classes]; the label `classes` is the background."""
    if weight is not None:
        raise NotImplementedError("focal loss with class weights needs mmcv's compiled operators")
    targets = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
    loss = ops.sigmoid_focal_loss(logits.float(), targets.float(), alpha, gamma)
    if reduction == "none":
        return loss
    return loss.sum() / len(logits) if reduction == "mean" else loss.sum()


def _missing_operator(name: str) -> Any:
    """mmcv.ops checks on import that each operator exists, so only calling one may fail."""
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{name} has no stand-in: it needs mmcv's compiled operators")

    return refuse


def install() -> None:
    """Call before importing mmdet's models. Does nothing where mmcv has its own operators."""
    if find_spec("mmcv._ext"):
        return
    extension = module_from_spec(ModuleSpec("mmcv._ext", loader=None))
    vars(extension).update(__getattr__=_missing_operator, nms=nms)
    sys.modules["mmcv._ext"] = extension

    for home, operator in (
        ("roi_align", roi_align),
        ("deform_conv", deform_conv2d),
        ("focal_loss", sigmoid_focal_loss),
    ):
        for module in (f"mmcv.ops.{home}", "mmcv.ops"):
            setattr(import_module(module), operator.__name__, operator)
    # Sends CUDA tensors down the plain PyTorch path that mmcv has for the CPU.
    vars(import_module("mmcv.ops.multi_scale_deform_attn")).update(IS_CUDA_AVAILABLE=False)
