"""`downscale` and `unit=pretrained` in YOLO's commands. The other libraries' own tests have theirs."""

import pytest
import torch
from detection_data import write, write_coco
from offline import isolate_ultralytics, ultralytics_state  # noqa: F401
from tiny_detectors import SMALL_YOLO

from unitfast import UnitModule
from unitfast.cli import main
from unitfast.core.recipes import DEFAULT_LOSS_WEIGHTS

ultralytics = isolate_ultralytics()
from unitfast.bgyolo.guidance import Teacher, load_teacher  # noqa: E402
from unitfast.integrations.ultralytics import YOLO, UnitTrainer, detector_of  # noqa: E402
from unitfast.integrations.ultralytics.model import GREY, MODULE_SETTINGS  # noqa: E402
from unitfast.integrations.ultralytics.unit_option import build_module  # noqa: E402

pytestmark = pytest.mark.usefixtures("ultralytics_state")


def unitfast(*words):
    return main([str(word) for word in words])


def flat(module):
    return torch.nn.utils.parameters_to_vector(module.parameters())


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    root = tmp_path_factory.mktemp("downscale")
    data, model = write_coco(root / "data", ["train", "val"]), write(root / "small.yaml", SMALL_YOLO)
    quick = ["imgsz=96", "batch=4", "nbs=4", "epochs=1", "device=cpu", "plots=False"]
    return lambda run, *words: unitfast("train", "--data", data, "--model", model, "-o", run, *quick, *words)


@pytest.fixture(scope="module")
def best(train, tmp_path_factory):
    """From a run that was interrupted and resumed."""
    run, real = tmp_path_factory.mktemp("run"), UnitTrainer.save_model

    def save_and_stop(trainer):
        real(trainer)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(UnitTrainer, "save_model", save_and_stop)
        assert train(run, "--downscale", 4, "unit=pretrained", "epochs=2") == 130
    assert train(run, "--downscale", 2, "unit=pretrained", "epochs=2") == 1
    assert train(run, "unit={'weights': 'pretrained', 'downscale': 4}", "epochs=2") == 0
    return run / "weights" / "best.pt"


def test_every_reader_of_a_run_keeps_the_factor(best):
    image = torch.rand(1, 3, 96, 96)
    expected = UnitModule.from_checkpoint(best)
    assert (expected.downscale, expected.downscale_for(2160, 3840)) == (4, 4)
    for module in (
        YOLO(best).model.unit_module,
        ultralytics.YOLO(best).model.unit_module,
        YOLO(best.with_name("last.pt")).model.unit_module,
        Teacher(load_teacher(best), ["conv1"]).enhancer,
    ):
        assert module.downscale == 4
        torch.testing.assert_close(module(image), expected(image), atol=0.02, rtol=0)


def test_val_runs_at_the_factor(best):
    model, seen = YOLO(best), set()
    model.model.unit_module.unit_backbone.register_forward_pre_hook(lambda _, x: seen.add(x[0].shape[-2:]))
    model.val(plots=False, rect=False)
    assert max(seen) == (24, 24)  # smaller ones count FLOPs


def test_the_summary_counts_the_smaller_network(best):
    flops, model = ultralytics.utils.torch_utils.get_flops, YOLO(best).model
    assert flops(model) - flops(detector_of(model)) == pytest.approx(3.87 / 16, rel=0.05)


@pytest.mark.parametrize(("words", "factor"), [([], 4), (["--downscale", 2], 2)])
def test_further_training_keeps_the_factor_unless_told(words, factor, train, best, tmp_path):
    assert train(tmp_path, "--model", best, *words) == 0
    assert UnitModule.from_checkpoint(tmp_path / "weights" / "best.pt").downscale == factor


@pytest.mark.parametrize(
    ("words", "factor"),
    [
        ([], 4),
        (["unit=paper"], 1),
        (["unit=paper", "--downscale", 2], 2),
        (["unit={folder}/own.safetensors"], 1),
    ],
)
def test_only_a_new_module_of_our_recipe_gets_the_default_factor(words, factor, train, tmp_path):
    UnitModule().save_checkpoint(tmp_path / "own.safetensors")
    assert train(tmp_path / "run", *(str(word).format(folder=tmp_path) for word in words)) == 0
    assert UnitModule.from_checkpoint(tmp_path / "run/weights/best.pt").downscale == factor


def test_bg_yolos_teacher(train, tmp_path):
    assert train(tmp_path, "--method", "bg-yolo", "--downscale", 8) == 0
    assert UnitModule.from_checkpoint(tmp_path / "3-cascade" / "weights" / "best.pt").downscale == 8


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--method", "plain", "--downscale", 2], "trains without one"),
        (["--downscale", 2, "unit={'downscale': 4}"], "unit= says 4"),
        (["unit={'downscale': 3}"], "1, 2, 4 or 8"),
    ],
)
def test_a_factor_that_cannot_apply_is_refused(words, cause, train, tmp_path, capsys):
    assert train(tmp_path, *words) == 1
    assert cause in capsys.readouterr().err


def test_a_module_keeps_its_factor_in_either_form():
    module = UnitModule(downscale=2)
    for unit in (module, {"weights": module}):
        assert build_module(unit, None, MODULE_SETTINGS).downscale == 2


def test_pretrained_gives_the_weights_and_leaves_the_recipe():
    new = build_module("pretrained", None, MODULE_SETTINGS)
    assert torch.equal(flat(new), flat(UnitModule.pretrained()))
    assert new.config() == UnitModule(**MODULE_SETTINGS).config()
    assert (new.loss_weights, new.pad_value, new.downscale_for(2160, 3840)) == (DEFAULT_LOSS_WEIGHTS, GREY, 4)

    own = UnitModule(stem_channels=(16, 16), loss_weights={"sp": 3}, alpha=0.7, downscale=2)
    again = build_module({"weights": "pretrained", "loss_weights": {"t": 7}}, own, MODULE_SETTINGS)
    assert torch.equal(flat(again), flat(new))
    assert (again.loss_weights, again.alpha, again.downscale) == (own.loss_weights | {"t": 7}, 0.7, 2)
