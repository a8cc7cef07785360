import subprocess
import sys

import pytest
import torch
from mmdet.models import ATSS
from mmdet_helpers import LAUNCHER, LOSSES, batch_of, build, random_images, run_on_two_ranks, small_retinanet
from mmengine.model import BaseModel, MMDistributedDataParallel
from mmengine.optim import AmpOptimWrapper, OptimWrapper

from unitfast.integrations.mmdet import UnitDetectorMixin

WITHOUT_PREDICTOR = {"data_preprocessor.unit_module.loss_acc": None}
PREDICTOR_WEIGHTED_0 = {"data_preprocessor.unit_module.loss_acc.loss_weight": 0}


def new_model(changes):
    """In float64 the module's ReLU decisions do not depend on how a batch is split."""
    model = build(small_retinanet(**changes))
    model.data_preprocessor.unit_module.double()
    return model


def rank_batch(rank):
    return batch_of(random_images((64, 64), (48 + 32 * rank, 64), seed=rank))


def gradients(model, batches):
    """Of the mean loss, with the two kinds of losses added by hand."""
    for batch in batches:
        data = model.data_preprocessor(batch, True)
        detection, _ = model.parse_losses(model.loss(data["inputs"], data["data_samples"]))
        ((detection + sum(data["unit_losses"].values())) / len(batches)).backward()
    return {name: weight.grad for name, weight in model.data_preprocessor.named_parameters()}


def recording_sgd(model):
    """An optimiser that stands still, and the module's gradients as each of its steps saw them."""
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0), []
    weights = dict(model.data_preprocessor.named_parameters())
    optimizer.register_step_pre_hook(lambda *_: seen.append({n: w.grad.clone() for n, w in weights.items()}))
    return optimizer, seen


def test_losses_reach_the_log_and_the_optimiser():
    model = new_model({})
    optimizer, seen = recording_sgd(model)
    log = model.train_step(rank_batch(0), OptimWrapper(optimizer))
    assert log.keys() == LOSSES | {"loss", "loss_cls", "loss_bbox"}
    assert log.pop("loss").item() == pytest.approx(sum(log.values()).item())
    torch.testing.assert_close(seen, [gradients(new_model({}), [rank_batch(0)])])


def test_losses_reach_the_log_and_the_optimiser_under_amp(monkeypatch):
    # mmengine's wrapper insists on a GPU, though its autocast and torch's scaler run on the CPU.
    monkeypatch.setattr("mmengine.optim.optimizer.amp_optimizer_wrapper.is_cuda_available", lambda: True)
    model, plain = build(small_retinanet()), build(small_retinanet())
    optimizer, seen = recording_sgd(model)
    wrapper = AmpOptimWrapper(optimizer=optimizer, dtype="bfloat16")
    wrapper.loss_scaler = torch.amp.GradScaler("cpu")
    dtypes = []
    model.backbone.conv1.register_forward_hook(lambda _, inputs, output: dtypes.append(output.dtype))

    log = model.train_step(rank_batch(0), wrapper)
    assert dtypes == [torch.bfloat16]
    assert all(log[name].dtype == torch.float32 and log[name] > 0 for name in LOSSES)
    with torch.autocast("cpu", torch.bfloat16):
        data = plain.data_preprocessor(rank_batch(0), True)
        losses = plain.loss(data["inputs"], data["data_samples"]) | data["unit_losses"]
    plain.parse_losses(losses)[0].backward()
    expected = {name: weight.grad for name, weight in plain.data_preprocessor.named_parameters()}
    assert all(gradient.any() for gradient in expected.values())
    torch.testing.assert_close(seen, [expected])


DDP_CASES = [
    ({}, {}),
    ({}, {"find_unused_parameters": True}),
    ({}, {"static_graph": True}),
    (WITHOUT_PREDICTOR, {}),
    (PREDICTOR_WEIGHTED_0, {}),
]


def train_rank(rank, folder):
    results = []
    for changes, options in DDP_CASES:
        model = new_model(changes)
        optimizer, seen = recording_sgd(model)
        parallel = MMDistributedDataParallel(model, broadcast_buffers=False, **options)
        # DDP notices a gradient that never came only in the next step.
        logs = [parallel.train_step(rank_batch(rank), OptimWrapper(optimizer)) for _ in range(3)]
        results.append((list(logs[-1]), seen))
    torch.save(results, f"{folder}/{rank}.pt")


def test_two_ranks_average_the_gradients_of_all_losses(tmp_path):
    run_on_two_ranks(train_rank, tmp_path)
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    for (changes, _), *by_rank in zip(DDP_CASES, *results, strict=True):
        expected = gradients(new_model(changes), [rank_batch(0), rank_batch(1)])
        for logged, seen in by_rank:
            assert LOSSES - set(logged) == ({"loss_acc"} if changes else set())
            torch.testing.assert_close(seen, [expected] * 3, rtol=1e-4, atol=1e-6)  # a float32 detector


def test_the_mixin_adds_the_losses_to_another_detector():
    class UnitATSS(UnitDetectorMixin, ATSS):
        pass

    config = small_retinanet(type=UnitATSS)
    config.bbox_head = {"type": "ATSSHead", "num_classes": 4, "in_channels": 16, "feat_channels": 32}
    config.bbox_head.anchor_generator = {"type": "AnchorGenerator", "ratios": [1.0], "scales": [4]}
    config.bbox_head.anchor_generator.strides = [8, 16, 32, 64, 128]
    config.bbox_head.loss_bbox = {"type": "GIoULoss"}
    config.train_cfg.assigner = {"type": "ATSSAssigner", "topk": 9}
    model = build(config)
    log = model.train_step(rank_batch(0), OptimWrapper(recording_sgd(model)[0]))
    assert log.keys() > LOSSES | {"loss_centerness"}


def test_mmengines_train_steps_are_its_own():
    assert build(small_retinanet()).train_step.__func__ is BaseModel.train_step
    for step in (BaseModel.train_step, MMDistributedDataParallel.train_step):
        assert step.__module__.startswith("mmengine.")


def test_mmdet_alone_is_enough():
    script = """
import sys
sys.modules["mmyolo"] = None  # as if it were not installed
sys.path.insert(0, sys.argv[2])
import stand_ins
stand_ins.install()
from mmengine import Config, MODELS
config = Config.fromfile(sys.argv[1])  # its custom_imports names the plug-in
config.model.backbone.update(depth=18, base_channels=8)
print(type(MODELS.build(config.model)).__name__, "UnitYOLODetector" in MODELS.module_dict)
"""
    command = [sys.executable, "-c", script, LAUNCHER.parent / "configs/fcos_r50.py", LAUNCHER.parent]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=600)
    assert result.stdout.split()[-2:] == ["UnitFCOS", "False"]
