"""The experiments of docs/accuracy.md, as calls of `unitfast compare`. Other arguments go to that command."""

import argparse
import sys
from pathlib import Path

import torch
from leads import LEADS

from unitfast import cli
from unitfast.integrations.ultralytics.model import MODULE_SETTINGS

SHORT = (
    "--model yolov5n --imgsz 256 --epochs 12 --seeds 0 1 optimizer=AdamW lr0=0.002 momentum=0.9 "
    "batch=16 nbs=16 warmup_epochs=1 warmup_bias_lr=0.0 mosaic=0.0 cache=ram"
)
UCRT, PAPER, UNIT = "plain ucrt=True label=UCRT alone", "unit unit=paper label=paper", "unit downscale=1"
# Each step's settings, then its methods.
STEPS = {
    "screen": (
        f"{SHORT} --imgsz 160 --epochs 6 --holdout 0.15",
        ["plain", UCRT, PAPER, UNIT]
        + [f"{UNIT} {change}" for change in ("loss_sp=1", "loss_sp=0.01", "loss_t=0", "ucrt=False")],
    ),
    "compare": (SHORT, ["plain", UCRT, PAPER, UNIT, "bg-yolo downscale=1"]),
    "finetune": (f"{SHORT} --epochs 3 lr0=0.0005", ["plain", UNIT]),
}
PRETRAINED = (
    "--trust-weights --imgsz 192 --epochs 20 --seeds 0 1 2 --holdout 0.15 optimizer=AdamW lr0=0.004 "
    "momentum=0.9 batch=16 nbs=16 warmup_epochs=1 warmup_bias_lr=0.0 close_mosaic=4 cache=ram "
    "channels_last=True"
)
CONTROLS = ["plain val=True label=plain", "constant"]
STEPS |= {
    "worth": (PRETRAINED, CONTROLS + [f"unit downscale={factor}" for factor in (1, 2, 4)]),
    "long": (f"{PRETRAINED} --epochs 60 close_mosaic=10", [*CONTROLS, "unit downscale=4"]),
    **{f"lead-{name}": (PRETRAINED, ["unit"]) for name in LEADS},
}


def pretrained_start(step, runs, seeds):
    import backbone

    if not step.startswith("lead-"):
        backbone.write(runs / "mobilenet.pt")
        return runs / "mobilenet.pt"
    for seed in seeds:
        torch.manual_seed(seed)
        module = LEADS[step.removeprefix("lead-")](**MODULE_SETTINGS)
        backbone.write(runs / f"{step}-{seed}.pt", module)
    return runs / f"{step}-{{seed}}.pt"


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("step", choices=STEPS)
    parser.add_argument("--data", required=True)
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--runs", type=Path, default=Path("runs", "accuracy"), help="a folder for all steps")
    arguments, others = parser.parse_known_args()
    step, data, runs = arguments.step, arguments.data, arguments.runs
    settings, methods = STEPS[step]
    words = [*settings.split(), "--data", data, "--methods", *methods, "--test-on"]
    if settings.startswith(PRETRAINED):  # the held-out images choose, and `val` reports
        words += ["haze", "cast", data, f"haze:{data}", f"cast:{data}"]
        words += ["--model", str(pretrained_start(step, runs, arguments.seeds or range(3)))]
    else:
        words += ["haze", "cast"]
    if step == "finetune":
        words += ["--model", str(runs / "compare/plain/seed-{seed}/weights/last.pt")]
    if arguments.seeds:
        words += ["--seeds", *map(str, arguments.seeds)]
    return cli.main(["compare", *words, "-o", str(runs / step), *others])


if __name__ == "__main__":
    sys.exit(main())
