"""Enhance an image, a video, a folder tree of them, or live video."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unitfast import Steady, frames
from unitfast.cli import devices, live, media, plan, weights
from unitfast.core import pictures
from unitfast.core.borders import Pixels
from unitfast.io import files
from unitfast.io.address import Address
from unitfast.io.outputs import OutputFiles

_LIGHT_FACTOR = 4  # from this downscale on, the kernels are at most a third of a video's work
_LIGHT_PIXELS = 512 * 512  # the network does so many in real time on one core


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=f"a file, a folder, {live.SOURCES}")
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="OUT",
        help=f"a folder, or for one input, a file, {live.TARGETS}",
    )
    weights.add_arguments(parser)
    parser.add_argument(
        "--colour", "--color", action="store_true", help="also correct the water's colour cast"
    )
    parser.add_argument(
        "--strength", type=float, default=1.0, metavar="X", help="from 0, the input, to 2 (default: 1)"
    )
    parser.add_argument(
        "--downscale",
        type=int,
        choices=(1, 2, 4, 8),
        help="estimate t on a picture this many times smaller (default: by its size, or as W says)",
    )
    parser.add_argument("--compare", action="store_true", help="write input, t and result side by side")
    devices.add_argument(parser)
    plan.add_bits(parser)
    plan.add_overwrite(parser)
    live.add_arguments(parser)


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class _Enhancer:
    def __init__(self, arguments: argparse.Namespace) -> None:
        strength = pictures.checked_strength(arguments.strength)
        self._module = module = weights.load(arguments).to(devices.named(arguments.device))
        module.pad_value = None  # files have no letterbox bars, and their grey pixels are content
        if arguments.downscale:
            module.downscale = arguments.downscale
        look: dict[str, Any] = {"colour": arguments.colour, "strength": strength}
        self._enhance = partial(module.enhance, compare=arguments.compare, **look)
        self._enhance_yuv = partial(frames.enhance, module, **look)
        self.takes_yuv = None if arguments.compare else partial(frames.stay_in_yuv, module)
        self._video: Path | None = None
        self._steady = Steady()

    def _of_video(self, frame: media.Frame) -> Pixels:
        if frame.source != self._video:
            self._video, self._steady = frame.source, Steady()
        # Idle OpenMP threads spin, on cores that the decoder and the encoder need.
        height, width, _ = frame.pixels.shape
        factor = self._module.downscale_for(height, width)
        is_light = factor >= _LIGHT_FACTOR or height * width <= _LIGHT_PIXELS * factor**2
        with _threads(max(torch.get_num_threads() // (3 if is_light else 1), 1)):
            if not isinstance(frame.pixels, np.ndarray):
                return self._enhance_yuv(pixels=frame.pixels, steady=self._steady)
            return pictures.enhance_visible(
                partial(self._enhance, steady=self._steady), frame.pixels, frame.alpha
            )

    def render(self, batch: list[media.Frame]) -> list[Pixels]:
        return [
            pictures.enhance_visible(self._enhance, frame.pixels, frame.alpha)
            if frame.seconds is None
            else self._of_video(frame)
            for frame in batch
        ]


def _files(arguments: argparse.Namespace, source: Path, output: Path) -> int:
    enhancer, jobs = _Enhancer(arguments), plan.outputs(source, output)
    results = OutputFiles("enhance", arguments.overwrite, [*jobs, arguments.weights])
    named_after_inputs = jobs.get(source) != output
    plan.check(jobs, results, named_after_inputs)
    work = media.Run(
        jobs, results, enhancer.render, arguments.bits, named_after_inputs, takes_yuv=enhancer.takes_yuv
    )
    status = work.run()
    print(f"Enhanced {work.done} of {len(jobs)} files into {files.printable(output)}")
    return status


def _live(arguments: argparse.Namespace, source: Address, target: Path | Address) -> int:
    results = OutputFiles("enhance", arguments.overwrite, [*live.inputs_of(source), arguments.weights])
    enhancer = _Enhancer(arguments)
    outcome = live.relay(arguments, source, target, results, enhancer.render, takes_yuv=enhancer.takes_yuv)
    name = target.name if isinstance(target, Address) else files.printable(target)
    return live.conclude(f"Enhanced {outcome.summary} into {name}", outcome)


def run(arguments: argparse.Namespace) -> int:
    with live.target_of(arguments) as target:
        if source := live.source_of(arguments, target):
            return _live(arguments, source, live.checked_target(source, target))
        assert isinstance(target, Path)
        return _files(arguments, Path(arguments.source), target)
