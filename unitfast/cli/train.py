"""Train an ultralytics model: with the module, without it, or by BG-YOLO. The same command resumes a run."""

import argparse
from pathlib import Path

from unitfast.cli import detectors, weights

_BG_YOLO_FLAGS = ("enhancer", "clear", "degraded", "vgg", "teacher")
_BG_YOLO_SETTINGS = ("guidance", "cyclegan", "separate", "cascade", "student")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    detectors.add_data(parser)
    parser.add_argument(
        "--model",
        help="a name such as yolov8n, yolov8n-seg or rtdetr-l, or a .yaml, trained from scratch; "
        "or weights: yolov8n.pt (default: yolov8n; for bg-yolo, yolov5s or the teacher's architecture)",
    )
    parser.add_argument(
        "--method",
        choices=("unit", "plain", "bg-yolo"),
        default="unit",
        help="unit (the default): with UnitModule and UCRT; plain: the detector alone; "
        "bg-yolo: a plain detector guided by a teacher that has an enhancer",
    )
    weights.add_downscale(parser, "default: 4, or the factor of --model's module")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="RUN", help="the run's folder")
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="start anew if RUN holds a run that this command cannot resume",
    )
    detectors.add_trust(parser)
    detectors.add_settings(
        parser,
        epochs="default: 100; for bg-yolo, 300 in each detector stage",
        imgsz="the longer side in pixels (default: 640; for bg-yolo, 416)",
        holdout="validate on this last share of the training images (default with test and no val: 0.1)",
    )
    group = parser.add_argument_group(
        "bg-yolo",
        "Dicts set up its parts: \"guidance={'layers': ['conv1', 'c3'], 'eta2': 0.1}\", "
        "\"cyclegan={'width': 16, 'blocks': 3, 'epochs': 5}\", and ultralytics settings for one stage in "
        "separate=, cascade= and student=.",
    )
    group.add_argument(
        "--enhancer", choices=("unit", "cyclegan"), help="default: cyclegan with --clear, otherwise unit"
    )
    group.add_argument("--clear", type=Path, metavar="FOLDER", help="CycleGAN's target images")
    group.add_argument(
        "--degraded", type=Path, metavar="FOLDER", help="its source images (default: D's training images)"
    )
    group.add_argument("--vgg", type=Path, metavar="FILE", help="VGG-16 weights (default: download them)")
    group.add_argument("--teacher", type=Path, metavar="W", help="a trained teacher: run the last stage only")


def _train(arguments: argparse.Namespace) -> Path:
    from unitfast.integrations.ultralytics import runs
    from unitfast.integrations.ultralytics.trainer import OPTIONS
    from unitfast.integrations.ultralytics.unit_option import unit_settings

    method, overwrite = arguments.method, arguments.overwrite
    settings = detectors.read_settings(arguments, own=OPTIONS + _BG_YOLO_SETTINGS)
    flags = {name: value for name in _BG_YOLO_FLAGS if (value := getattr(arguments, name)) is not None}
    if "unit" in settings and (method == "plain" or settings["unit"] is False):
        raise ValueError("unit= sets up the module of --method unit; --method plain trains without one")
    if arguments.downscale is not None:
        if method == "plain":
            raise ValueError("--downscale sets up the module; --method plain trains without one")
        given = settings.get("unit", True)
        if isinstance(given, dict) and given.get("downscale", arguments.downscale) != arguments.downscale:
            raise ValueError(f"--downscale is {arguments.downscale}, but unit= says {given['downscale']}")
        settings["unit"] = unit_settings(given) | {"downscale": arguments.downscale}
    if method == "bg-yolo":
        from unitfast import bgyolo

        flags |= {"model": arguments.model, "overwrite": overwrite}
        return bgyolo.train(arguments.data, arguments.output, **flags, **settings)
    if misplaced := [f"--{name}" for name in flags] + [f"{n}=" for n in _BG_YOLO_SETTINGS if n in settings]:
        raise ValueError(f"{', '.join(misplaced)} would have no effect without --method bg-yolo")
    model = arguments.model or "yolov8n"
    return runs.train(
        arguments.output, arguments.data, model, settings, {"method": method}, overwrite=overwrite
    )


def run(arguments: argparse.Namespace) -> int:
    from unitfast.integrations.ultralytics import trust_weights

    with trust_weights(arguments.trust_weights):
        print(f"Best weights: {_train(arguments)}")
    return 0
