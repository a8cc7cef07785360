"""A small YOLO on an ImageNet backbone, for where ultralytics' COCO weights are out of reach."""

import timm
import torch
from timm.data import IMAGENET_DEFAULT_STD
from torchvision.ops import Conv2dNormActivation
from ultralytics.nn.tasks import DetectionModel

from unitfast.integrations.ultralytics import trust_weights
from unitfast.integrations.ultralytics.model import UnitDetectionModel, on_layers_of
from unitfast.io.files import replacing

BACKBONE = "timm/mobilenetv3_small_100.lamb_in1k"
UP = [-1, 1, "nn.Upsample", [None, 2, "nearest"]]
DESCRIPTION = {
    "nc": 3,
    "reg_max": 8,
    "backbone": [
        [-1, 1, "TorchVision", [96, "mobilenet_v3_small", None, True, 3, True]],
        [0, 1, "Index", [24, 4]],  # stride 8
        [0, 1, "Index", [48, 9]],  # stride 16
        [0, 1, "Index", [96, 12]],  # stride 32
    ],
    "head": [
        [-1, 1, "Conv", [64, 1]],
        UP,
        [[-1, 2], 1, "Concat", [1]],
        [-1, 1, "C3k2", [64, False]],
        UP,
        [[-1, 1], 1, "Concat", [1]],
        [-1, 1, "C3k2", [48, False]],
        [[10, 7, 4], 1, "Detect", ["nc"]],
    ],
}


def pretrained_detector():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = DetectionModel(DESCRIPTION, verbose=False)
    backbone = model.model[0].m
    # timm names its tensors differently, but has torchvision's layers in the same order.
    source = timm.create_model(f"hf-hub:{BACKBONE}", pretrained=True).state_dict()
    backbone.load_state_dict(dict(zip(backbone.state_dict(), source.values(), strict=False)))
    # ultralytics sets BatchNorm's eps to 100 times timm's, which would swamp these variances.
    for layer in backbone.modules():
        if isinstance(layer, Conv2dNormActivation):
            layer[0].weight.data *= 10
            layer[1].running_mean *= 10
            layer[1].running_var *= 100
    backbone[0][0].weight.data /= torch.tensor(IMAGENET_DEFAULT_STD).view(3, 1, 1)  # BatchNorm takes the mean
    return model


def write(path, module=None):
    """A run must resume from the same bytes, so a file that exists is kept."""
    if path.exists():
        return
    model = pretrained_detector()
    if module is not None:
        with trust_weights():  # torchvision's layers are not among the known ones
            model = on_layers_of(model, UnitDetectionModel)
        model.unit_module = module
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        torch.save({"model": model, "train_args": {"task": "detect"}}, partial)
