import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from detection_data import NAMES, write_yolo
from tiny_detectors import transformers_detector

from unitfast import UnitModule

pytest.importorskip("torchvision")
pytest.importorskip("pycocotools")
pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
SMALL = ["--epochs", "1", "--imgsz", "96", "--batch", "2", "--workers", "0"]


@pytest.fixture
def example(shared, tmp_path):
    """Runs a script on eight real images."""
    for split, count in (("train", 8), ("val", 2)):
        paths = sorted(shared(f"data/uodd/images/{split}").iterdir())[:count]
        (tmp_path / f"{split}.txt").write_text("\n".join(map(str, paths)))
    (tmp_path / "data.yaml").write_text("train: train.txt\nval: val.txt\nnc: 3\n")

    def run(*words):
        command = [sys.executable, *words, "--data", tmp_path / "data.yaml", "-o", tmp_path / "out"]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


def test_torchvision_under_torchrun(example, tmp_path):
    model = ["--model", "fasterrcnn_mobilenet_v3_large_320_fpn", "--from-scratch"]
    assert "Average Precision" in example(*TORCHRUN, EXAMPLES / "train_torchvision.py", *model, *SMALL)
    assert (
        UnitModule.from_checkpoint(tmp_path / "out" / "model.pt", "rgb")(torch.rand(3, 8, 8)).isfinite().all()
    )


@pytest.mark.parametrize("kind", ["detr", "rt_detr"])
def test_transformers_under_torchrun(kind, example, tmp_path):
    pytest.importorskip("transformers")
    for part in transformers_detector(kind):
        part.save_pretrained(tmp_path / "start")
    output = example(*TORCHRUN, EXAMPLES / "train_transformers.py", "--model", tmp_path / "start", *SMALL)
    assert "Average Precision" in output
    assert (tmp_path / "out" / "unit_module.safetensors").exists()


def test_any_model(example):
    losses = [float(text) for text in re.findall(r"loss (\S+)", example(EXAMPLES / "train_any_model.py"))]
    assert len(losses) == 3
    assert losses[-1] < losses[0]


def test_the_examples_scoring(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    from training_loop import print_coco_scores

    from unitfast import datasets

    split = datasets.read(write_yolo(tmp_path)).splits["val"]
    for shift, expected in ((0, "1.000"), (100, "0.000")):
        answers = iter([target | {"boxes": target["boxes"] + shift} for _, target in split])
        print_coco_scores(split, NAMES, lambda _, answers=answers: next(answers))
        assert re.search(r"Average Precision.* = (\S+)", capsys.readouterr().out)[1] == expected
