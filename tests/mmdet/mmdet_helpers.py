import os
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import launch
import torch
import torch.distributed as dist
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.registry import MODELS
from mmengine.structures import InstanceData

LAUNCHER = Path(launch.__file__)
CONFIGS = LAUNCHER.parent / "configs"
LOSSES = {"loss_t", "loss_sp", "loss_tv", "loss_cc", "loss_acc"}
PREFIX = "data_preprocessor.unit_module."


def module_config(channels=(32, 32), kernels=(9, 9), **changes):
    """With every argument that official configs spell out."""
    layers = {"norm_cfg": {"type": "GN", "num_groups": 8}, "act_cfg": {"type": "ReLU"}}
    backbone = {"stem_channels": channels, "large_kernels": kernels, "small_kernels": (3, 3), "dw_ratio": 1.0}
    head = {"in_channels": channels[1], "hid_channels": channels[1], "out_channels": 3}
    config = Config(
        {
            "type": "UnitModule",
            "unit_backbone": {"type": "UnitBackbone", **backbone, **layers},
            "t_head": {"type": "THead", **head, **layers},
            "a_head": {"type": "AHead"},
            "loss_t": {"type": "TransmissionLoss", "loss_weight": 500},
            "loss_sp": {"type": "SaturatedPixelLoss", "loss_weight": 0.01},
            "loss_tv": {"type": "TotalVariationLoss", "loss_weight": 0.01},
            "loss_cc": {"type": "ColorCastLoss", "loss_weight": 0.1},
            "loss_acc": {"type": "AssistingColorCastLoss", "channels": channels[1], "loss_weight": 0.1},
            "alpha": 0.9,
            "t_min": 0.001,
        }
    )
    for path, value in changes.items():
        *parents, name = path.split(".")
        (config[parents[0]] if parents else config)[name] = value
    return config.to_dict()


def small_retinanet(**changes):
    """The model config of a narrow RetinaNet that downloads nothing."""
    config = Config.fromfile(CONFIGS / "retinanet_r50.py")
    config.merge_from_dict(
        {
            "model.backbone": {"depth": 18, "base_channels": 8, "init_cfg": None},
            "model.neck": {"in_channels": [8, 16, 32, 64], "out_channels": 16},
            "model.bbox_head": {"in_channels": 16, "feat_channels": 16, "stacked_convs": 1},
            "model.test_cfg.score_thr": 0,
        }
    )
    config.merge_from_dict({f"model.{path}": value for path, value in changes.items()})
    return config.model


def build(config, seed=0):
    torch.manual_seed(seed)
    return MODELS.build({"_scope_": "mmdet", **config})


def random_images(*sizes, seed=0):
    random = torch.Generator().manual_seed(seed)
    water = torch.tensor([90, 140, 30], dtype=torch.uint8)[:, None, None]
    return [water + torch.randint(60, (3, *size), dtype=torch.uint8, generator=random) for size in sizes]


def batch_of(images):
    samples = []
    for image in images:
        size = tuple(image.shape[1:])
        sample = DetDataSample(metainfo={"img_shape": size, "ori_shape": size, "scale_factor": (1.0, 1.0)})
        sample.gt_instances = InstanceData(bboxes=torch.tensor([[4.0, 6, 36, 38]]), labels=torch.tensor([1]))
        samples.append(sample)
    return {"inputs": images, "data_samples": samples}


def shrunk(config_name, side=96):
    """Launcher arguments for a shipped config at a small size, with no download and no workers."""
    options = ["model.backbone.init_cfg=None", "randomness.seed=0", "default_hooks.logger.interval=1"]
    # mmengine keeps one visualizer and one log per name for the life of the process.
    options += [f"visualizer.name=run{uuid4().hex}", f"experiment_name=run{uuid4().hex}"]
    for split, resize in (("train", 2), ("val", 1), ("test", 1)):
        loader = f"{split}_dataloader"
        options += [f"{loader}.num_workers=0", f"{loader}.persistent_workers=False", f"{loader}.batch_size=2"]
        options += [f"{loader}.pin_memory=False", f"{loader}.dataset.pipeline.{resize}.scale=({side},{side})"]
    return [str(CONFIGS / f"{config_name}.py"), "--cfg-options", "train_cfg.val_interval=1", *options]


def run_on_two_ranks(function, folder, *arguments):
    """Calls function(rank, folder, *arguments) in two processes, joined by gloo over loopback."""
    script = (
        "import sys, launch; launch.register_types(); import mmdet_helpers; "
        f"from {function.__module__} import {function.__name__} as function; "
        "mmdet_helpers.be_rank(function, *sys.argv[1:])"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", script, folder, *arguments],
            env=environment | {"LOCAL_RANK": str(rank), "OMP_NUM_THREADS": "1"},
        )
        for rank in range(2)
    ]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def be_rank(function, folder, *arguments):
    rank = int(os.environ["LOCAL_RANK"])
    dist.init_process_group("gloo", Path(folder, "store").as_uri(), rank=rank, world_size=2)
    function(rank, folder, *arguments)
    dist.destroy_process_group()


def fused_calls(profile):
    """The batch shapes that the fused forward operator was given."""
    return [
        tuple(event.input_shapes[0])
        for event in profile.events()
        if event.name == "unitfast::unit_network" and getattr(event.cpu_parent, "name", "") != event.name
    ]
