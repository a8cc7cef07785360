"""The MMDetection plug-in, in the environment that .ci/mmdet builds."""

import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("mmengine")
ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / "examples" / "mmdet"), str(ROOT / "tests" / "mmdet")]

import launch  # noqa: E402

launch.register_types()

from mmdet_helpers import CONFIGS, batch_of, build, random_images  # noqa: E402


def retinanet(variant):
    config = launch.Config.fromfile(CONFIGS / "retinanet_r50.py").model
    config.backbone.init_cfg = None
    if variant == "plain":
        config.type, config.data_preprocessor.type = "RetinaNet", "DetDataPreprocessor"
        del config.data_preprocessor["unit_module"]
    elif variant == "reference":
        config.data_preprocessor.unit_module.update(backend="reference", check_range=False)
    return build(config)


def test_step(take_turns):
    def step(model):
        data = model.data_preprocessor(batch_of(images), True)
        model.parse_losses(model(**data, mode="loss"))[0].backward()

    images = random_images((360, 480), (333, 400))
    steps = {v: lambda model=retinanet(v): step(model) for v in ("plain", "ours", "reference")}  # noqa: B008
    take_turns("RetinaNet ResNet-50 forward and backward, two images of about 360x480", steps, 3)


@torch.no_grad()
def test_preprocessor(take_turns):
    images = random_images((750, 1333), (768, 1024))
    preprocessors = {variant: retinanet(variant).data_preprocessor for variant in ("ours", "reference")}
    works = {v: lambda each=each: each(batch_of(images)) for v, each in preprocessors.items()}
    take_turns("MMDetection's preprocessor at test time, two images of about 760x1200", works, 7)
