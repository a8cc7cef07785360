import json
import math
import subprocess
import sys

import launch
import pytest
import torch
from mmdet_helpers import CONFIGS, LAUNCHER, LOSSES, PREFIX, fused_calls, run_on_two_ranks, shrunk
from mmengine.config import Config
from mmengine.model import MMDistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

import unitfast

# Optimiser, learning rate, weight decay, epochs and the weights of loss_t and loss_sp, from the
# paper's Tables 11 and 12; then the official configs' limit on the gradient norm.
PAPER = {
    "yolov5_s": ("SGD", 0.01, 5e-4, 100, 500, 0.01, 35),
    "yolov6_s": ("SGD", 0.01, 5e-4, 100, 500, 0.01, 35),
    "yolov7_t": ("SGD", 0.01, 5e-4, 100, 500, 0.01, 55),
    "yolov8_s": ("SGD", 0.01, 5e-4, 100, 500, 0.01, 10),
    "yolox_s": ("SGD", 0.01, 5e-4, 100, 500, 0.01, 55),
    "rtmdet_s": ("AdamW", 0.004, 0.05, 100, 500, 0.01, 35),
    "faster_rcnn_r50": ("SGD", 0.02, 1e-4, 12, 500, 0.1, 35),
    "cascade_rcnn_r50": ("SGD", 0.02, 1e-4, 12, 500, 0.01, 35),
    "fcos_r50": ("SGD", 0.01, 1e-4, 12, 500, 0.1, 35),
    "retinanet_r50": ("SGD", 0.01, 1e-4, 12, 500, 0.1, 35),
    "tood_r50": ("SGD", 0.01, 1e-4, 12, 500, 0.1, 35),
    "detr_r50": ("AdamW", 1e-4, 1e-4, 500, 1000, 0.01, 0.1),
    "dino_r50": ("AdamW", 1e-4, 1e-4, 12, 1000, 0.01, 0.1),
}
FEW_PROPOSALS = ["model.train_cfg.rpn_proposal.max_per_img=16", "model.test_cfg.rpn.max_per_img=16"]
KEEP_ALL_BOXES = [
    "model.test_cfg.score_thr=0",
    "model.test_cfg.rcnn.score_thr=0",
]  # the detectors are untrained
SMALLER = {
    "faster_rcnn_r50": FEW_PROPOSALS,
    "cascade_rcnn_r50": FEW_PROPOSALS,
    "dino_r50": ["model.num_queries=100"],  # no more than a small image has tokens
}


def values_under(config, key):
    if isinstance(config, dict):
        return [config[key]] if key in config else values_under(list(config.values()), key)
    return [value for item in config for value in values_under(item, key)] if isinstance(config, list) else []


def logged_rows(work_dir):
    (scalars,) = work_dir.glob("*/vis_data/scalars.json")
    return [json.loads(line) for line in scalars.read_text().splitlines()]


@pytest.fixture(autouse=True)
def private_environment(monkeypatch):
    """The launcher sets this for its process."""
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "")
    monkeypatch.delenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")


@pytest.mark.parametrize("name", sorted(path.stem for path in CONFIGS.glob("*.py")))
def test_config_has_the_papers_settings(name):
    config = Config.fromfile(CONFIGS / f"{name}.py")
    optimizer, module = config.optim_wrapper.optimizer, config.model.data_preprocessor.unit_module
    found = (optimizer.type, optimizer.lr, optimizer.weight_decay, config.train_cfg.max_epochs)
    found += (module.loss_t.loss_weight, module.loss_sp.loss_weight, config.optim_wrapper.clip_grad.max_norm)
    assert found == PAPER[name]
    assert [module[f"loss_{loss}"].loss_weight for loss in ("tv", "cc", "acc")] == [0.01, 0.1, 0.1]
    assert optimizer.get("momentum") == (0.9 if optimizer.type == "SGD" else None)
    assert config.train_dataloader.batch_size == 4
    assert set(values_under(config.model, "num_classes")) == {4}

    yolo_like = not name.endswith("r50")
    for loader in (config.train_dataloader, config.val_dataloader, config.test_dataloader):
        assert values_under(loader, "scale") == [(640, 640) if yolo_like else (1344, 768)]
    hooks = [hook for hook in config.get("custom_hooks", []) if "SyncNorm" not in hook.type]
    assert [(hook.type, 1 - hook.momentum) for hook in hooks] == [("EMAHook", 0.9999)] * yolo_like


@pytest.mark.parametrize("name", PAPER)
def test_detector_takes_a_training_and_a_validation_step(name, drawn_duo, tmp_path):
    # YOLOv6's last layers start at 0 and its first step has learning rate 0, so it needs a second.
    steps = 2 if name == "yolov6_s" else 1
    arguments = [*shrunk(name), *SMALLER.get(name, []), *KEEP_ALL_BOXES]
    arguments += [f"train_cfg.max_epochs={steps}", f"train_cfg.val_interval={steps}"]
    arguments += ["default_hooks.checkpoint=None", "--data-root", str(drawn_duo), "--work-dir", str(tmp_path)]
    stepped = {}

    def record(optimizer, *_):
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        stepped.update({weight: weight.grad.norm().item() for weight in weights if weight.grad is not None})

    with register_optimizer_step_pre_hook(record):
        runner = launch.main(arguments)
    model = runner.model
    module = model.data_preprocessor.unit_module
    assert runner.iter == steps
    assert all(0 < stepped[weight] < math.inf for weight in module.parameters())
    *_, training, validation = logged_rows(tmp_path)
    assert 0 <= validation["coco/bbox_mAP"] <= 1  # absent if there were no detections to score
    assert all(0 < training[loss] < math.inf for loss in {*LOSSES, "loss"})
    assert training["loss"] > sum(training[loss] for loss in LOSSES)

    # The detector's losses alone reach the module too, through the fused kernels.
    model.train()
    with torch.profiler.profile(record_shapes=True) as profile:
        data = model.data_preprocessor(next(iter(runner.train_dataloader)), True)
    assert sum(shape[0] for shape in fused_calls(profile)) == 2
    detection, _ = model.parse_losses(model(data["inputs"], data["data_samples"], "loss"))
    network = [*module.unit_backbone.parameters(), *module.t_head.parameters()]
    assert all(0 < gradient.norm() < math.inf for gradient in torch.autograd.grad(detection, network))


def test_trains_saves_resumes_and_evaluates_on_uodd(uodd_as_duo, tmp_path):
    def arguments(folder, epochs, *more):
        options = [f"train_cfg.max_epochs={epochs}", "default_hooks.checkpoint.interval=1", *KEEP_ALL_BOXES]
        options += [f"{split}_evaluator.outfile_prefix={tmp_path / split}" for split in ("val", "test")]
        places = ["--data-root", str(uodd_as_duo), "--work-dir", str(tmp_path / folder)]
        return [*shrunk("yolov5_s", 128), *options, *places, *more]

    def saved(epoch):
        return torch.load(tmp_path / "run" / f"epoch_{epoch}.pth", weights_only=False)

    subprocess.run([sys.executable, LAUNCHER, *arguments("run", 1)], check=True, timeout=900)
    with pytest.raises(SystemExit, match="a new run would overwrite"):
        launch.main(arguments("run", 2))

    at_first_step = []

    def record(optimizer, *_):
        weights = optimizer.param_groups[0]["params"]
        at_first_step.append((weights[0].detach().clone(), list(optimizer.state.get(weights[0], {}))))

    with register_optimizer_step_pre_hook(record):
        resumed = launch.main(arguments("run", 2, "--resume"))
    first, second, stem = saved(1), saved(2), f"{PREFIX}unit_backbone.stem.0.conv.weight"
    assert (resumed.epoch, resumed.iter, len(at_first_step)) == (2, 8, 4)
    weight, state = at_first_step[0]
    assert torch.equal(weight, first["ema_state_dict"][f"module.{stem}"])  # EMAHook stores them swapped
    assert "momentum_buffer" in state
    assert not torch.equal(first["state_dict"][stem], second["state_dict"][stem])

    for_rgb = unitfast.UnitModule.from_checkpoint(tmp_path / "run" / "epoch_2.pth")
    assert torch.equal(for_rgb.unit_backbone.stem[0].conv.weight, second["state_dict"][stem].flip(1))

    tested = launch.main(arguments("test", 2, "--test", str(tmp_path / "run" / "epoch_2.pth")))
    torch.testing.assert_close(dict(tested.model.state_dict()), dict(second["state_dict"]), rtol=0, atol=0)
    in_training, afterwards = (json.loads((tmp_path / f"{s}.bbox.json").read_text()) for s in ("val", "test"))
    assert len({box["image_id"] for box in afterwards}) == 4
    assert afterwards == in_training
    assert 0 <= tested.message_hub.get_scalar("test/coco/bbox_mAP").current() <= 1

    torch.save(
        {"state_dict": {k: v for k, v in second["state_dict"].items() if k != stem}}, tmp_path / "x.pth"
    )
    with pytest.raises(ValueError, match=f"does not fit this config.*{stem}"):
        launch.main(arguments("test", 2, "--test", str(tmp_path / "x.pth")))


def launch_rank(rank, folder, data_root):
    options = ["train_cfg.max_epochs=2", "train_cfg.val_interval=2", "model_wrapper_cfg.device_ids=None"]
    options += ["train_dataloader.batch_size=1", "train_dataloader.num_workers=1", *KEEP_ALL_BOXES]
    runner = launch.main([*shrunk("yolox_s"), *options, "--data-root", data_root, "--work-dir", folder])
    assert isinstance(runner.model, MMDistributedDataParallel)
    module = runner.model.module.data_preprocessor.unit_module
    torch.save(module.state_dict(), f"{folder}/rank{rank}.pt")


def test_two_ranks_train_and_validate_in_step(drawn_duo, tmp_path):
    run_on_two_ranks(launch_rank, tmp_path, drawn_duo)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["t_head.conv2.conv.bias"].all()  # it starts at 0, and each rank had another image
    *_, training, validation = logged_rows(tmp_path)
    assert training.keys() > LOSSES
    assert "coco/bbox_mAP" in validation


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "no config file absent.py"),
        ([CONFIGS / "fcos_r50.py", "--data-root", "absent"], "absent is not a folder"),
        ([CONFIGS / "fcos_r50.py", "--resume"], "holds no checkpoint to resume from"),
    ],
)
def test_launcher_names_what_is_missing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        launch.main([str(argument) for argument in arguments])
    assert not list(tmp_path.iterdir())


def test_amp_reaches_the_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = launch.read_config(launch.parse_arguments([str(CONFIGS / "yolov8_s.py"), "--amp"]))
    assert config.optim_wrapper.type == "AmpOptimWrapper"
