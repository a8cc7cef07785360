import csv
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from detection_data import NAMES, SCENES, picture_of, snapshot, write, write_coco, write_yolo
from offline import isolate_ultralytics, ultralytics_state  # noqa: F401
from PIL import Image
from torch.nn.utils import prune

from unitfast import UnitModule
from unitfast.io import images

ultralytics = isolate_ultralytics()
from unitfast import datasets  # noqa: E402
from unitfast.integrations.ultralytics import YOLO, UnitDetectionModel, UnitTrainer, detector_of, prepare_data  # noqa: E402
from unitfast.integrations.ultralytics.model import GREY, LOGGED  # noqa: E402

pytestmark = pytest.mark.usefixtures("ultralytics_state")
slow = pytest.mark.slow
QUICK = {"imgsz": 64, "batch": 4, "nbs": 4, "epochs": 1, "plots": False, "device": "cpu", "verbose": False}
OWN = {"init": "official", "stem_channels": (16, 16), "large_kernels": (5,), "loss_weights": {"sp": 3.0}}
NO_LOSSES = dict.fromkeys(UnitModule().loss_weights, 0)


def new_model(name="yolov8n", **settings):
    torch.manual_seed(0)
    model = UnitDetectionModel(f"{name}.yaml", nc=2, verbose=False)
    model.args = ultralytics.cfg.get_cfg()
    model.unit_module = UnitModule(pad_value=GREY, check_range=False, **settings)
    return model


def new_batch(copies=1):
    count = 2 * copies
    return {
        "img": torch.rand(2, 3, 128, 128, generator=torch.Generator().manual_seed(0)).repeat(copies, 1, 1, 1),
        "batch_idx": torch.arange(count).float(),
        "cls": torch.zeros(count, 1),
        "bboxes": torch.tensor([[0.5, 0.5, 0.9, 0.9]] * count),
    }


def new_trainer(data, folder, weights=None, **settings):
    trainer = UnitTrainer(
        overrides=QUICK | {"model": "yolov8n.yaml", "data": data, "save_dir": folder} | settings
    )
    trainer.model = trainer.get_model("yolov8n.yaml", weights, verbose=False)
    return trainer


def logged(folder):
    with (folder / "results.csv").open() as file:
        return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]


def flat(module):
    return torch.cat([weight.detach().flatten() for weight in module.parameters()])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return str(write_coco(tmp_path_factory.mktemp("data"), ["train", "val"]))


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    """A short run with a module far from the identity, so that losing it shows."""
    folder = tmp_path_factory.mktemp("run")
    model = YOLO("yolov8n.yaml")
    model.train(data=data, save_dir=str(folder), unit=OWN, **QUICK | {"epochs": 2})
    return folder, model.trainer


@pytest.fixture
def best(run):
    return str(run[0] / "weights" / "best.pt")


@pytest.mark.parametrize("name", ["yolov5n", "yolov6n", "yolov8n", "yolo11n", "yolo26n"])
def test_the_detection_loss_reaches_the_module(name):
    model = new_model(name, loss_weights=NO_LOSSES)
    losses, items = model(new_batch())
    assert not losses[-5:].any()
    assert tuple(items)[-7:] == LOGGED
    losses.sum().backward()
    for key, weight in model.unit_module.named_parameters():
        assert (weight.grad.abs().sum() > 0) != key.startswith("loss_acc"), key


def test_the_losses_keep_the_papers_balance_at_any_batch_size():
    model = new_model()
    own = torch.stack(list(model.unit_module.loss(new_batch()["img"])[1].values()))
    (small, _), (paper, items) = model(new_batch(1)), model(new_batch(4))
    torch.testing.assert_close(paper[-5:], own)  # at the paper's batch of 8 they count once
    torch.testing.assert_close(paper, 4 * small, rtol=1e-3, atol=0)  # and grow as the detector's do
    torch.testing.assert_close(items["loss_t"], own[0] / 500)


@pytest.mark.parametrize("training", [True, False])
def test_ready_predictions_keep_the_losses(training):
    """As `compile`, distillation and validation call it."""
    model, batch = new_model().train(training), new_batch()
    losses = model.loss(batch, model(batch["img"]))[0]
    torch.testing.assert_close(
        losses[-5:], torch.stack(list(model.unit_module.loss(batch["img"])[1].values())) / 4
    )
    assert losses[-5:].requires_grad


def test_mean_t_and_the_clipped_share_leave_the_bars_out():
    model, batch = new_model(init="official"), new_batch()
    batch["img"][:, :, 33:] = GREY
    enhanced, transmission, _ = (x[:1, :, :33] for x in model.unit_module.predict(batch["img"], show=True))
    items = model(batch)[1]
    assert items["mean_t"] == pytest.approx(transmission.mean().item(), abs=0.02)
    assert items["clipped"] == pytest.approx(
        ((enhanced == 0) | (enhanced == 1)).float().mean().item(), abs=0.03
    )
    assert items["clipped"] > 0.2


def test_scattered_grey_pixels_are_content():
    model, batch = new_model(init="official"), new_batch()
    batch["img"][:, :, ::3, ::3] = GREY  # every pixel that is sampled
    transmission = model.unit_module.predict(batch["img"], show=True)[1]
    assert model(batch)[1]["mean_t"] == pytest.approx(transmission[0, :, ::3, ::3].mean().item(), abs=1e-4)


def test_square_and_rectangular_padding_give_nearly_the_same_picture(shared):
    frame = images.read(shared("data/fullres/urpc_005540_1920x1080.jpg"))[0][None] / 255
    frame = F.interpolate(frame, (180, 320), mode="area")
    torch.manual_seed(0)
    module = YOLO("yolov8n.yaml").model.unit_module
    module.t_head.conv2.conv.bias.data.zero_()  # t near 0.5, so that A matters

    def difference():
        square, wide = (module(F.pad(frame, [0, 0, bar, bar], value=GREY))[:, :, bar:-bar] for bar in (70, 6))
        return 255 * (square - wide).abs().mean()

    masked = difference()
    module.pad_value = None
    assert masked < 1 < difference() / 5


def test_the_summary_counts_the_module(data, tmp_path, monkeypatch):
    flops, model = ultralytics.utils.torch_utils.get_flops, new_model()
    alone = flops(detector_of(model))
    assert 3.75 < flops(model) - alone < 3.9  # its convolutions, and a little for GroupNorm
    printed = []
    monkeypatch.setattr(ultralytics.utils.LOGGER, "info", printed.append)
    trained = new_trainer(data, tmp_path, unit=OWN).get_model("yolov8n.yaml")
    (summary,) = (line for line in printed if "GFLOPs" in line)
    assert alone < flops(trained) < flops(model)
    assert summary.endswith(f" {flops(trained):.1f} GFLOPs")


@pytest.mark.parametrize("asked", [None, True])
def test_channels_last_applies_on_a_cpu_when_asked_for(asked, data, tmp_path):
    trainer = new_trainer(data, tmp_path, channels_last=asked)
    trainer.setup_model()
    assert trainer.model.model[0].conv.weight.is_contiguous() != bool(asked)


def test_hooks_on_the_module_fire_in_training_and_prediction():
    model, calls = new_model(), []
    model.unit_module.register_forward_hook(lambda *_: calls.append(model.training))
    model(new_batch())
    model.eval()(new_batch()["img"])
    assert calls == [True, False]


def test_uninitialised_warm_up_input_is_accepted():
    assert YOLO("yolov8n.yaml").model.eval()(torch.full((1, 3, 32, 32), 1e30))[0].shape[0] == 1


def test_a_run_logs_the_module_and_saves_its_picture(run):
    rows = logged(run[0])
    assert len(rows) == 2
    assert all(row[f"{part}/{name}"] > 0 for row in rows for part in ("train", "val") for name in LOGGED)
    assert Image.open(run[0] / "unit_module.jpg").width == 3 * 256 + 2 * 4  # no bars, enlarged fourfold


def test_the_saved_module_is_the_trained_average(run, best):
    module, trainer = YOLO(best).model.unit_module, run[1]
    assert (module.large_kernels, module.loss_weights["sp"], module.pad_value) == ((5,), 3, GREY)
    average = flat(trainer.ema.ema.unit_module)
    assert torch.equal(flat(YOLO(trainer.last).model.unit_module), average.half().float())
    assert not torch.equal(average, flat(trainer.model.unit_module))
    torch.testing.assert_close(average, flat(trainer.model.unit_module), atol=1e-4, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"augment": True}])
def test_stock_yolo_predicts_with_the_module(best, settings):
    model, picture, seen = ultralytics.YOLO(best), picture_of(SCENES[2]), []
    model.model.model[0].register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    model.predict(picture, imgsz=96, verbose=False, **settings)
    image = torch.tensor(np.array(picture)).permute(2, 0, 1)[None] / 255
    enhanced = model.model.unit_module(image)
    torch.testing.assert_close(seen[-3 if settings else -1], enhanced)
    assert (enhanced - image).abs().mean() > 0.02


def test_routes_that_would_lose_the_module_are_refused(best, data, tmp_path):
    settings = QUICK | {"data": prepare_data(data), "save_dir": str(tmp_path)}
    with pytest.raises(KeyError, match=r"from unitfast\.integrations\.ultralytics import YOLO"):
        ultralytics.YOLO(best).train(**settings)
    model = YOLO(best)
    with pytest.raises(TypeError, match="UnitTrainer"):
        model.train(ultralytics.models.yolo.detect.DetectionTrainer, **settings)
    with pytest.raises(ValueError, match="lose the module"):
        model.export(format="imx")
    for other in ("yolo26n-depth.yaml", "yolo26n-sem.yaml", "yolov8n-world.yaml", "yoloe-v8n.yaml"):
        with pytest.raises(ValueError, match="This model's head is"):
            YOLO(other)


def test_a_stock_model_does_not_take_the_detector_unasked(best, data, tmp_path):
    stock, trained = ultralytics.YOLO("yolov8n.yaml"), YOLO(best).model
    before = flat(stock.model)
    for source in (best, trained, {"model": trained}):
        with pytest.raises(ValueError, match="lose the enhancer"):
            stock.load(source)
    with pytest.raises(ValueError, match="lose the enhancer"):
        stock.train(data=prepare_data(data), save_dir=str(tmp_path), pretrained=best, **QUICK)
    assert torch.equal(flat(stock.model), before)
    for asked in (
        stock.load(detector_of(trained)).model,
        new_trainer(data, tmp_path, trained, unit=False).model,
    ):
        assert type(asked) is ultralytics.nn.tasks.DetectionModel
        assert torch.equal(flat(asked.model[:-1]), flat(trained.model[:-1]))


def test_further_training_starts_from_the_trained_module(best, data, tmp_path):
    weights = YOLO(best).model
    module = new_trainer(data, tmp_path, weights, unit={"loss_weights": {"t": 7}}).model.unit_module
    assert torch.equal(flat(module), flat(weights.unit_module))
    assert module.loss_weights == weights.unit_module.loss_weights | {"t": 7}
    assert all(weight.requires_grad for weight in module.parameters())
    assert torch.equal(flat(YOLO("yolov8n.yaml").load(best).model.unit_module), flat(module))


def test_a_given_module_or_weight_file_is_the_start(data, tmp_path):
    given = UnitModule(**OWN)
    given.save_checkpoint(tmp_path / "unit.safetensors")
    for unit in (given, str(tmp_path / "unit.safetensors")):
        module = new_trainer(data, tmp_path, unit=unit).model.unit_module
        assert torch.equal(flat(module), flat(given))
        assert (module.pad_value, module.check_range, module.loss_weights["sp"]) == (GREY, False, 3)


def started(model, data, folder, **settings):
    """The module with which `train` begins."""

    def stop(trainer):
        raise InterruptedError(trainer.model.unit_module)

    model.add_callback("on_train_start", stop)
    with pytest.raises(InterruptedError) as caught:
        model.train(data=data, save_dir=str(folder), **QUICK | settings)
    return caught.value.args[0]


@pytest.mark.parametrize("route", ["unit=", "checkpoint", "description"])
def test_training_keeps_a_changed_layer_and_refuses_a_hook(route, best, data, tmp_path):
    def arranged(change):
        model = YOLO(best if route == "checkpoint" else "yolov8n.yaml")
        module = UnitModule() if route == "unit=" else model.model.unit_module
        change(module.t_head.conv1)
        return module, started(model, data, tmp_path, unit=module if route == "unit=" else {"downscale": 2})

    given, module = arranged(lambda layer: setattr(layer.gn, "num_groups", 1))
    assert (module.t_head.conv1.gn.num_groups, module.pad_value) == (1, GREY)
    assert (given.downscale, module.downscale) == ((1, 1) if route == "unit=" else (4, 2))
    assert torch.equal(flat(module), flat(given))
    with pytest.raises(ValueError, match=r"t_head\.conv1\.conv has a hook"):
        arranged(lambda layer: prune.l1_unstructured(layer.conv, "weight", 0.5))


def test_a_new_models_module_follows_the_seed_unless_it_was_given_weights(data, tmp_path):
    first, second = (started(YOLO("yolov8n.yaml"), data, tmp_path) for _ in range(2))
    assert torch.equal(flat(first), flat(second))
    model, shipped = YOLO("yolov8n.yaml"), UnitModule.pretrained()
    model.model.unit_module.load_state_dict(shipped.state_dict())
    assert torch.equal(flat(started(model, data, tmp_path)), flat(shipped))


def test_the_papers_recipe_by_name(data, tmp_path):
    default, paper = (new_trainer(data, tmp_path, unit=unit).model.unit_module for unit in (True, "paper"))
    assert (default.init, default.loss_weights["sp"], default.pad_value) == ("identity", 10, GREY)
    assert (paper.init, paper.loss_weights["sp"], paper.pad_value) == ("official", 0.01, None)


@pytest.mark.parametrize("mosaic", [True, False])
def test_ucrt_replaces_the_hsv_jitter_and_leaves_the_bars_grey(data, tmp_path, mosaic):
    def samples(**settings):
        trainer = new_trainer(data, tmp_path, translate=0.3, **settings)
        dataset = trainer.build_dataset(trainer.data["train"], batch=4)
        if not mosaic:
            dataset.close_mosaic(trainer.args)
        ultralytics.utils.torch_utils.init_seeds(5)
        return torch.cat([dataset[index]["img"] for index in range(len(dataset))], dim=1)

    untouched = samples(ucrt=False, hsv_h=0, hsv_s=0, hsv_v=0)
    bars = (untouched == 114).all(0)
    recoloured = samples(ucrt={"hue_prob": 1, "saturation_prob": 1, "value_prob": 1})
    assert bars.float().mean() > 0.05
    assert (recoloured[:, bars] == 114).all()
    assert (recoloured != untouched).any(0)[~bars].float().mean() > 0.9
    assert torch.equal(samples(ucrt={"hue_prob": 0, "saturation_prob": 0, "value_prob": 0}), untouched)
    with pytest.raises(ValueError, match="ucrt=False to use hsv_v"):
        samples(hsv_v=0.2)


def test_the_users_files_are_never_altered(tmp_path):
    root = write_yolo(tmp_path / "data")
    with (root / "images" / "train" / "0.jpg").open("ab") as file:
        file.write(b"trailer")  # ultralytics takes this for damage, and saves the image again
    write(root / "labels" / "train" / "1.txt", "0 0.9 0.5 1.2 0.5\n")  # and would drop this image
    before = snapshot(root)
    trainer = new_trainer(str(root / "data.yaml"), tmp_path / "run", cache="disk")
    labels = trainer.build_dataset(trainer.data["train"], batch=4).labels
    assert snapshot(root) == before
    assert list(trainer.data["names"].values()) == NAMES
    np.testing.assert_allclose(labels[0]["bboxes"][0], [24 / 96, 26 / 64, 32 / 96, 32 / 64], atol=1e-6)
    np.testing.assert_allclose(labels[1]["bboxes"], [[0.65, 0.5, 0.7, 0.5]], atol=1e-6)


def test_a_damaged_image_is_counted(tmp_path):
    write(write_yolo(tmp_path) / "images" / "val" / "0.jpg", "no image")
    assert "1 unreadable images" in datasets.read(tmp_path).report()


def test_a_checkpoints_data_follows_edits_to_the_labels(tmp_path):
    staged = prepare_data(write_yolo(tmp_path), holdout=0.5)
    assert prepare_data(staged) == staged
    write(tmp_path / "labels" / "train" / "3.txt", "0 0.5 0.5 0.5 0.5\n")
    assert (Path(prepare_data(staged)).parent / "labels/val/1/3.txt").read_text().startswith("0 0.5")


def test_checkpoints_name_only_these_classes_and_load_restricted(best):
    """The paths are a stored format: moving one of them breaks users' checkpoints."""
    allowed = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    names = torch.serialization.get_unsafe_globals_in_checkpoint(best)
    torch.serialization.add_safe_globals(allowed)
    layers = "Backbone Block ColourCastPredictor ConvNorm LargeKernel LastConv TransmissionHead"
    assert {name for name in names if name.startswith("unitfast")} == {
        "unitfast.integrations.ultralytics.model.UnitDetectionModel",
        "unitfast.module.UnitModule",
        *(f"unitfast.reference.{layer}" for layer in layers.split()),
    }
    checkpoint, _ = ultralytics.nn.tasks.torch_safe_load(best, safe_only=True)
    assert isinstance(checkpoint["model"].unit_module, UnitModule)


def test_half_precision_channels_last_and_autocast():
    model, batch = new_model(init="official"), new_batch()
    expected = model(batch)[0][-5:]
    with torch.autocast("cpu", torch.bfloat16):
        losses = model.to(memory_format=torch.channels_last)(batch)[0]
    losses.sum().backward()
    torch.testing.assert_close(losses[-5:], expected, rtol=0.05, atol=0)
    assert all(weight.grad.isfinite().all() for weight in model.unit_module.parameters())
    assert model.eval().half()(batch["img"].half())[0].isfinite().all()


@slow
def test_stock_weights_gain_a_module_and_freezing_spares_it(data, tmp_path):
    stock = ultralytics.YOLO("yolo26n.yaml")
    stock.save(tmp_path / "stock.pt")
    model = YOLO(tmp_path / "stock.pt")
    start = UnitModule()
    model.train(data=data, save_dir=str(tmp_path / "run"), unit=start, freeze=3, **QUICK | {"epochs": 2})
    assert torch.equal(model.model.model[0].conv.weight, stock.model.model[0].conv.weight.half().float())
    assert (flat(model.model.unit_module) - flat(start).half()).abs().max() > 1e-4


@slow
@pytest.mark.parametrize("unit", [OWN, False])
def test_an_interrupted_run_resumes_as_it_was(data, tmp_path, unit):
    def interrupt(trainer):
        raise KeyboardInterrupt

    model = YOLO("yolov8n.yaml")
    model.add_callback("on_model_save", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.train(
            data=data, save_dir=str(tmp_path), unit=unit, ucrt={"hue_delta": 9}, **QUICK | {"epochs": 2}
        )
    model = YOLO(tmp_path / "weights" / "last.pt")
    saved, resumed = flat(model.model), []
    model.add_callback("on_train_start", lambda trainer: resumed.append(flat(trainer.model)))
    model.train(resume=True)
    assert torch.equal(resumed[0], saved)
    assert [row["epoch"] for row in logged(tmp_path)] == [1, 2]
    assert isinstance(model.model, UnitDetectionModel) == bool(unit)
    assert model.trainer.train_loader.dataset.ucrt.hue_delta == 9


@slow
def test_a_failed_save_leaves_the_last_checkpoint_whole(run, monkeypatch):
    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[:100])
        raise OSError("disk full")

    before = snapshot(run[0])
    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises(OSError, match="disk full"):
        run[1].save_model()
    assert snapshot(run[0]) == before


@slow
def test_edited_settings_of_a_new_model_are_kept(data, tmp_path):
    model = YOLO("yolov5n.yaml")
    model.model.unit_module.loss_weights["t"] = 0
    model.train(data=data, save_dir=str(tmp_path), **QUICK)
    assert model.model.unit_module.loss_weights["t"] == logged(tmp_path)[0]["train/loss_t"] == 0


@slow
@pytest.mark.parametrize("kind", ["onnx", "torchscript"])
def test_exports_hold_the_module(best, kind):
    pytest.importorskip("onnxruntime")
    model = YOLO(best)
    for layer in model.model.modules():  # statistics of this image, so that the outputs depend on it
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    image = F.pad(torch.rand(1, 3, 96, 128), [0, 0, 16, 16], value=GREY)
    with torch.no_grad():
        model.model.train()(image)
        expected, bare = model.model.eval()(image)[0], model.model._predict_once(image)[0]
    exported = model.export(format=kind, imgsz=128, **({"simplify": False} if kind == "onnx" else {}))
    found = ultralytics.nn.autobackend.AutoBackend(exported)(image)
    # In pixels. Folding BatchNorm into the convolutions alone moves this untrained detector by 0.02.
    assert (found - expected).abs().max() < 0.1 < 100 < (bare - expected).abs().max()


@slow
def test_compiled_training_keeps_the_losses(data, tmp_path):
    layers = (
        "backbone: [[-1, 1, Conv, [16, 3, 4]], [-1, 1, Conv, [16, 3, 2]]]\nhead: [[[1], 1, Detect, [nc]]]"
    )
    small = write(tmp_path / "small.yaml", f"nc: 2\n{layers}")  # compiles in seconds
    for compiled in (False, True):
        model = YOLO(small)
        model.train(
            data=data, save_dir=str(tmp_path / str(compiled)), compile=compiled, **QUICK | {"epochs": 2}
        )
    assert hasattr(model.trainer.model, "_orig_mod")
    for eager, compiled in zip(logged(tmp_path / "False"), logged(tmp_path / "True"), strict=True):
        for name in LOGGED:
            assert compiled[f"train/{name}"] == pytest.approx(eager[f"train/{name}"], rel=1e-2)


@slow
def test_two_ranks_end_with_identical_modules(data, tmp_path):
    script = Path(__file__).with_name("yolo_cpu_ranks.py")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    notes = write(tmp_path / "run" / "notes.txt", "the launch would delete this")
    subprocess.run([sys.executable, script, data, tmp_path / "run"], env=environment, check=True, timeout=900)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    assert notes.exists()
    assert first["images"] != second["images"]
    assert torch.equal(first["end"], second["end"])
    assert not torch.equal(first["end"], first["start"])
    assert first["settings"] == second["settings"] == ((5,), 9)
