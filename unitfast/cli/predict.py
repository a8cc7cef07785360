"""Detect objects in an image, a video or a folder of them."""

import argparse
import json
import sys
from collections import Counter
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from unitfast.cli import detectors

DETECTIONS = "detections.jsonl"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    detectors.add_weights(parser)
    parser.add_argument(
        "source", metavar="SOURCE", help="an image, a video, a folder, or another ultralytics source"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="OUT",
        help=f"a folder for pictures and {DETECTIONS}",
    )
    detectors.add_settings(
        parser, imgsz="default: the size it was trained at", conf="lowest score (default: 0.25)"
    )


def _input_files(predictor: Any) -> list[str]:
    return getattr(predictor.dataset, "files", [])  # a stream has none


def _keep_inputs(predictor: Any) -> None:
    for file in map(Path, _input_files(predictor)):
        if predictor.save_dir in (file.parent.resolve(), file.resolve().parent):
            raise ValueError(f"the results could overwrite {file}: choose another -o than its folder")


def run(arguments: argparse.Namespace) -> int:
    settings = {"save": True, "verbose": False} | detectors.read_settings(arguments)
    output: Path = arguments.output
    model = detectors.load(arguments.weights)
    model.add_callback("on_predict_start", _keep_inputs)
    results = model.predict(arguments.source, stream=True, save_dir=str(output), **settings)
    first = list(islice(results, 1))  # a bad source fails here, before earlier results are replaced
    frames: Counter[str] = Counter()
    boxes = 0
    output.mkdir(parents=True, exist_ok=True)
    with (output / DETECTIONS).open("w", encoding="utf-8") as lines:
        for result in tqdm(chain(first, results), desc="detecting", unit="frame"):
            line = {"source": result.path, "frame": frames[result.path], "detections": result.summary()}
            print(json.dumps(line, ensure_ascii=False), file=lines, flush=True)
            frames[result.path] += 1
            boxes += len(result)
    print(f"Found {boxes} objects in {frames.total()} frames; the results are in {output}")
    unread = [file for file in _input_files(model.predictor) if file not in frames]
    for file in unread:
        print(f"{file} could not be read", file=sys.stderr)
    return 1 if unread else 0
