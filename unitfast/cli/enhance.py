"""Enhance an image or a folder of images."""

import argparse
import sys
from pathlib import Path

import torch
from PIL import Image
from tqdm import tqdm

from unitfast import UnitModule, images


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="FILE_OR_FOLDER")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT", help="a folder, or for one image, a file"
    )
    parser.add_argument(
        "--weights",
        type=Path,
        metavar="W",
        help="a weight file or official checkpoint (default: the shipped weights)",
    )
    parser.add_argument(
        "--channel-order", choices=("rgb", "bgr"), help="what W was trained on, if it does not say"
    )


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in images.SUFFIXES


def _plan(source: Path, output: Path) -> dict[Path, Path]:
    """Each input's output."""
    if source.is_dir():
        inside = source.resolve() in output.resolve().parents  # then earlier results are no inputs
        jobs = {
            path: output / path.relative_to(source)
            for path in sorted(source.rglob("*"))
            if _is_image(path)
            and path.is_file()
            and not any(part.startswith(".") for part in path.relative_to(source).parts)
            and not (inside and output.resolve() in path.resolve().parents)
        }
        if not jobs:
            raise ValueError(f"{source} holds no images ({', '.join(images.SUFFIXES)})")
    elif source.exists():
        jobs = {source: output if _is_image(output) and not output.is_dir() else output / source.name}
    else:
        raise FileNotFoundError(f"{source} does not exist")
    inputs = {path.resolve() for path in jobs}
    for path, target in jobs.items():
        if target.resolve() in inputs or (target.exists() and target.samefile(path)):
            raise ValueError(f"writing {target} would overwrite an input; choose another output")
    return jobs


def run(arguments: argparse.Namespace) -> int:
    jobs = _plan(arguments.source, arguments.output)
    weights = arguments.weights
    module = (
        UnitModule.from_checkpoint(weights, arguments.channel_order) if weights else UnitModule.pretrained()
    )
    failures = 0
    for path, target in tqdm(jobs.items(), desc="enhancing", unit="image"):
        try:
            image, exif = images.read(path)
            with torch.inference_mode():
                images.write(target, module.predict(image), exif)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            tqdm.write(f"{path}: {error}", file=sys.stderr)
            failures += 1
    print(f"Enhanced {len(jobs) - failures} of {len(jobs)} images into {arguments.output}")
    return 1 if failures else 0
