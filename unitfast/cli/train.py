"""Train a YOLO detector, with or without the module. The same command resumes an interrupted run."""

import argparse
import json
from pathlib import Path
from typing import Any

from unitfast.cli import detectors
from unitfast.files import replacing

RECORD = "command.json"
# ultralytics lets a resumed run change these, and they are what one changes after a crash.
_FREE_ON_RESUME = {"batch", "cache", "device", "patience", "plots", "save_period", "workers"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    detectors.add_data(parser)
    parser.add_argument(
        "--model",
        default="yolov8n",
        help="a name such as yolov8n (the default) or a .yaml, trained from scratch; or weights: yolov8n.pt",
    )
    parser.add_argument(
        "--method",
        choices=("unit", "plain"),
        default="unit",
        help="unit (the default): with UnitModule and UCRT; plain: the detector alone",
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="RUN", help="the run's folder")
    detectors.add_settings(
        parser,
        epochs="default: 100",
        imgsz="the longer side in pixels (default: 640)",
        holdout="validate on this last share of the training images, such as 0.1",
    )


def _request(arguments: argparse.Namespace) -> dict[str, str]:
    """With absolute paths. A bare yolov8n.pt stays bare, since it is a file only after its download."""
    data, model = Path(arguments.data), Path(arguments.model)
    return {
        "data": str(data.resolve()) if data.exists() else arguments.data,
        "model": str(model.resolve()) if model.parent.parts and model.exists() else arguments.model,
        "method": arguments.method,
    }


def _check_same_command(run: Path, command: dict[str, Any]) -> None:
    if not (run / RECORD).exists():
        raise ValueError(f"{run} holds weights that this command did not train: choose another -o")
    recorded = json.loads((run / RECORD).read_bytes())
    changes = [
        f"{name} was {recorded.get(name, 'the default')} and is now {command.get(name, 'the default')}"
        for name in sorted((recorded.keys() | command.keys()) - _FREE_ON_RESUME)
        if recorded.get(name) != command.get(name)
    ]
    if changes:
        raise ValueError(
            f"{run} holds another run: {'; '.join(changes)}. "
            "Repeat its command to resume it, or choose another -o"
        )


def _start(arguments: argparse.Namespace, settings: dict[str, Any], command: dict[str, Any]) -> None:
    run: Path = arguments.output
    several_gpus = "," in str(settings.get("device"))
    if several_gpus and run.is_dir() and any(run.iterdir()):
        raise ValueError(f"ultralytics empties {run} when it starts on several GPUs: choose a new -o")
    name = arguments.model
    if not Path(name).suffix:
        print(f"Training {name} from scratch. For pretrained weights, pass --model {name}.pt")
        name += ".yaml"
    model = detectors.load(name)

    def record(trainer: Any) -> None:
        with replacing(trainer.save_dir / RECORD) as partial:
            partial.write_text(json.dumps(command, indent=2))

    model.add_callback("on_train_start", record)  # after a multi-GPU launch has emptied the folder
    model.train(**({"unit": False} if arguments.method == "plain" else {}) | settings)


def run(arguments: argparse.Namespace) -> int:
    from unitfast.integrations.ultralytics.trainer import OPTIONS

    settings = detectors.read_settings(arguments, own=OPTIONS)
    if "unit" in settings and (arguments.method == "plain" or settings["unit"] is False):
        raise ValueError("unit= sets up the module of --method unit; --method plain trains without one")
    folder: Path = arguments.output
    request = _request(arguments)
    command = json.loads(json.dumps(request | settings, default=str))
    settings |= {"data": request["data"], "save_dir": str(folder.resolve())}

    last, best = folder / "weights" / "last.pt", folder / "weights" / "best.pt"
    if last.exists() or best.exists():
        _check_same_command(folder, command)
    if last.exists():
        model = detectors.load(last)
        if 0 < model.ckpt["epoch"] + 1 < model.ckpt["train_args"]["epochs"]:
            kept = _FREE_ON_RESUME | {"data", "holdout", "save_dir"}
            model.train(resume=True, **{name: value for name, value in settings.items() if name in kept})
        else:
            print(f"{folder} has finished. To train further, pass --model {best} and another -o")
    elif best.exists():
        raise ValueError(f"{folder} has no last.pt to resume from: choose another -o")
    else:
        _start(arguments, settings, command)
    print(f"Best weights: {best}")
    return 0
