import csv
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from detection_data import snapshot, write, write_coco
from offline import isolate_ultralytics, ultralytics_state  # noqa: F401
from PIL import Image
from task_data import write_data, write_model

from unitfast import UnitModule
from unitfast.cli import main

ultralytics = isolate_ultralytics()
from unitfast.compare import Method, plot, tables, water  # noqa: E402
from unitfast.compare.cost import Cost  # noqa: E402
from unitfast.compare.results import Results, Row  # noqa: E402
from unitfast.integrations.ultralytics import YOLO, prepare_data  # noqa: E402
from unitfast.integrations.ultralytics.coco_scores import SCORES, CocoScorer  # noqa: E402
from unitfast.integrations.ultralytics.lock import locked  # noqa: E402
from unitfast.integrations.ultralytics.model import GREY, MODULE_SETTINGS  # noqa: E402
from unitfast.integrations.ultralytics.unit_option import build_module  # noqa: E402
from unitfast.integrations.ultralytics.validator import CocoIdsValidator  # noqa: E402

pytestmark = pytest.mark.usefixtures("ultralytics_state")
slow = pytest.mark.slow
LEARNING = "mosaic=0 scale=0 translate=0 fliplr=0 optimizer=AdamW lr0=0.01 warmup_epochs=0 nbs=4 batch=4"


def command(folder, *words):
    if not (folder / "data").exists():
        write_data(folder / "data", "detect"), write_model(folder, "detect")
    places = ["--data", folder / "data", "--model", folder / "small-detect.yaml", "-o", folder / "out"]
    return [str(word) for word in ("compare", *places, "--imgsz", 96, "--device", "cpu", *words)]


def lines(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_a_method_carries_the_papers_ablations():
    common = {"epochs": 3, "unit": "paper", "eta2": 0.1}
    method = Method.parse(
        "bg-yolo loss_tv=0 stem_channels=(16, 16) layers=['conv1', 'c3'] label=No TV, small"
    )
    settings = method.settings(common)
    assert (method.label, settings["guidance"]) == ("No TV, small", {"layers": ["conv1", "c3"], "eta2": 0.1})
    module = build_module(settings["unit"], None, MODULE_SETTINGS)
    assert module.config() == UnitModule.paper(loss_weights={"tv": 0}, stem_channels=(16, 16)).config()
    assert method.teacher(common).name == Method.parse("unit stem_channels=(16,16) loss_tv=0").name
    assert Method.parse("plain ucrt=True").settings(common) == {"epochs": 3, "ucrt": True}
    assert Method.parse("unit alpha=-1").name != Method.parse("unit alpha=1").name


def test_the_control_is_the_module_with_t_held_at_a_half():
    control, module = build_module("constant", None, MODULE_SETTINGS), UnitModule(**MODULE_SETTINGS)
    for weight in module.t_head.conv2.parameters():
        torch.nn.init.zeros_(weight)
    image = torch.rand(2, 3, 64, 64)
    image[..., :20, :] = GREY
    torch.testing.assert_close(control.predict(image), module.predict(image))
    assert not list(control.parameters())
    assert build_module(True, control, MODULE_SETTINGS).t == 0.5
    assert build_module({"downscale": 2}, control, MODULE_SETTINGS).downscale == 2


def test_the_scores_are_pycocotools():
    coco, cocoeval = pytest.importorskip("pycocotools.coco"), pytest.importorskip("pycocotools.cocoeval")
    random, scorer, truths, found = np.random.default_rng(0), CocoScorer(), [], []
    for image in range(12):
        boxes = np.hstack([random.integers(0, 300, (image, 2)), random.integers(8, 150, (image, 2))])
        guesses = np.tile(boxes, (2, 1)) + random.integers(-4, 5, (2 * image, 4))
        classes, confidences = random.integers(0, 2, image), random.random(2 * image)
        own, theirs = (
            np.column_stack([boxes, classes]),
            np.column_stack([guesses, np.tile(classes, 2), confidences]),
        )
        for table, rows in ((own, truths), (theirs, found)):
            for row in table.tolist():
                rows.append(
                    {"image_id": image, "category_id": int(row[4]), "bbox": row[:4], "score": row[-1]}
                )
                rows[-1] |= {"id": len(rows), "area": row[2] * row[3], "iscrowd": 0}
            table[:, 2:4] += table[:, :2]
        scorer.add(own, theirs)
    truth = coco.COCO()
    truth.dataset = {
        "annotations": truths,
        "images": [{"id": n} for n in range(12)],
        "categories": [{"id": 0}, {"id": 1}],
    }
    truth.createIndex()
    expected = cocoeval.COCOeval(truth, truth.loadRes(found), "bbox")
    expected.evaluate(), expected.accumulate(), expected.summarize()
    overall, per_class = scorer.scores({0: "a", 1: "b", 2: "absent"})
    assert list(overall.values()) == pytest.approx(expected.stats[:6].tolist())
    assert min(overall.values()) > 0.05
    assert set(per_class[2].values()) == {None}


@pytest.mark.parametrize("shift", ["haze", "cast"])
def test_shifted_water_is_repeatable_and_spares_the_bars(shift, tmp_path):
    data = ultralytics.data.utils.check_det_dataset(prepare_data(write_data(tmp_path, "detect")))

    def first_image(kind):
        validator = kind(args={"imgsz": 96, "rect": False}, save_dir=tmp_path / "out")
        validator.data, validator.stride = data, 32
        return validator.build_dataset(data["val"], batch=1)[0]["img"].float()

    clear = first_image(CocoIdsValidator)
    shifted, again = (first_image(water.shifting(CocoIdsValidator, shift)) for _ in range(2))
    assert torch.equal(shifted, again)
    assert (shifted[:, :16] == 114).all()
    kept = shifted[:, 16:80].std((1, 2)) / clear[:, 16:80].std((1, 2))
    assert all(0.35 < share < 0.6 if shift == "haze" else 0.55 < share < 0.75 for share in kept)


def test_the_table_has_means_deviations_and_the_paired_interval():
    def row(label, values):
        scores = [dict.fromkeys(SCORES, value / 100) | {"AP_large": None} for value in values]
        return Row(label, {"val": scores}, [60.0, 120.0, 180.0], Cost(1234, 8.7, 30.0))

    plain, other = row("plain", [10, 20, 30]), row("=a|b $^$", [11, 22, 33])
    results = Results("Caption", [0, 1, 2], [plain, other], plain)
    text = tables.markdown(results)
    assert (
        f"| =a\\|b \\$^\\$ |{' 22.0 ± 11.0 |' * 5} - | +2.0 (-0.5 to +4.5) |" in text
    )  # t = 4.303, over sqrt(3)
    assert "| plain | 1,234 | 8.70 | 30.0 | 2.0 ± 1.0 |" in text
    line = list(csv.DictReader(tables.summary_csv(results).splitlines()))[1]
    assert (line["method"], line["gain_low"], line["AP_large"]) == ("'=a|b $^$", "-0.4841", "")
    assert plot.png(results).startswith(b"\x89PNG")
    level = Results("Caption", [0, 1, 2], [plain, row("level", [9.99, 19.99, 29.99])], plain)
    assert "| +0.0 (+0.0 to +0.0) |" in tables.markdown(level)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--methods", "unti"], "a method is one of"),
        (["--methods", "unit", "unit label=again"], "given twice"),
        (["--methods", "plain downscale=2"], "no effect with plain"),
        (["--methods", "plain", "alpha=0.5"], "no effect with these methods"),
        (["--methods", "unit holdout=0.1"], "cannot differ"),
        (["--methods", "unit alfa=1"], "'alfa' is not a valid"),
        (["--methods", "unit alpha=7"], "alpha must be"),
        (["--methods", "constant t=0"], "above 0"),
        (["--methods", "bg-yolo layers=c9"], "guided layers"),
        (["device=cpu,99"], "'device=99'"),
        (["--seeds", 1, 1], "seed 1 is given twice"),
        (["--seeds", "0,1"], "whole numbers"),
        (["--test-on", "hase"], "hase does not exist"),
        (["--split", "test"], "no test split"),
        (["--model", "yolov8n-cls"], "is for classify"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(words, cause, tmp_path, capsys):
    assert main(command(tmp_path, *words)) == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_users_table_and_a_folder_in_use_are_spared(tmp_path, capsys):
    mine = write(tmp_path / "out" / "table.md", "mine")
    assert main(command(tmp_path)) == 1
    assert "--overwrite" in capsys.readouterr().err
    with locked(tmp_path / "out"):
        done = subprocess.run(
            [sys.executable, "-m", "unitfast", *command(tmp_path, "--overwrite")], capture_output=True
        )
    assert b"in use" in done.stderr
    assert mine.read_text() == "mine"


@slow
def test_a_comparison_is_interrupted_resumed_and_extended(tmp_path, capsys):
    out, methods = (
        tmp_path / "out",
        ["plain", "constant", "bg-yolo downscale=4", "unit downscale=4 label=Unit"],
    )
    words = ["--methods", *methods, "--seeds", 5, "--epochs", 100, *LEARNING.split(), "--device", "cpu,cpu"]
    words = command(tmp_path, *words, "--test-on", "haze")
    first, last = (
        subprocess.Popen([sys.executable, "-m", "unitfast", *words]),
        out / "constant/seed-5/weights/last.pt",
    )
    while not last.exists() and first.poll() is None:
        time.sleep(0.02)
    os.kill(first.pid, signal.SIGTERM)
    assert first.wait() == 128 + signal.SIGTERM
    begun = lines(out / "constant/seed-5/results.csv")
    assert main(words) == 0
    assert "0 of 4 runs" in capsys.readouterr().out  # the unit run is the teacher
    epochs = lines(out / "constant/seed-5/results.csv")
    assert (len(begun) < len(epochs) == 100, epochs[0], epochs[-1]["train/mean_t"]) == (True, begun[0], "0.5")
    assert sorted(seconds := [float(epoch["time"]) for epoch in epochs]) == seconds

    plain, constant, student, unit = (line for line in lines(out / "table.csv") if line["test"] == "val")
    assert min(float(line["AP50"]) for line in (plain, constant, student, unit)) > 50
    assert float(unit["gain"]) == pytest.approx(float(unit["AP"]) - float(plain["AP"]), abs=1e-3)
    assert plain["parameters"] == constant["parameters"] == student["parameters"]
    assert int(unit["parameters"]) - int(plain["parameters"]) == pytest.approx(31_000, abs=500)
    assert float(unit["gflops"]) > float(plain["gflops"]) == float(student["gflops"]) > 0
    assert float(student["training_seconds"]) > float(unit["training_seconds"])
    assert Image.open(out / "plot.png").width > 1000
    (guided,) = out.glob("bg-yolo*/seed-5/4-student/weights/last.pt")
    assert YOLO(guided).ckpt["train_args"]["weight_decay"] == YOLO(last).ckpt["train_args"]["weight_decay"]

    weights, table = {path: path.read_bytes() for path in out.rglob("*.pt")}, (out / "table.md").read_text()
    assert main([*words, "--methods", "plain", "--epochs", "7"]) == 1
    assert "epochs was 100 and is now 7" in capsys.readouterr().err
    assert (out / "table.md").read_text() == table
    other = write_coco(tmp_path / "other", ["test"])
    before = snapshot(other)
    assert main([*words, "--methods", "plain", "--test-on", str(other), "haze", f"haze:{other}"]) == 0
    own, unseen, hazy, unseen_hazy = lines(out / "runs.csv")
    assert unseen_hazy["AP"] == hazy["AP"] != own["AP"]
    assert (unseen["test"], unseen["AP"], snapshot(other)) == (str(other), own["AP"], before)
    assert main([*words, "--methods", "plain", "constant"]) == 0
    assert "2 of 2 runs are done already" in capsys.readouterr().out
    assert weights == {path: path.read_bytes() for path in out.rglob("*.pt")}
    assert json.loads((out / "plain/seed-5/command.json").read_text())["seed"] == 5
