"""What enhance and predict share for live video: the options, the recording and standard output."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from tqdm import tqdm

from unitfast.cli import media, plan
from unitfast.io import address, files
from unitfast.io.address import Address
from unitfast.io.outputs import OutputFiles

if TYPE_CHECKING:
    from unitfast.video import Step, TakesYuv

SOURCES = "a camera's number, an address such as rtsp://... or udp://..., or - for standard input"
TARGETS = "an address, or - for standard output"
_FORMATS = {"mpegts": "mpegts", "nut": "nut", "y4m": "yuv4mpegpipe"}
_RECORDED = (".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mts", ".ts", ".webm")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("live video")
    group.add_argument(
        "--late",
        choices=("drop", "keep"),
        help="for frames that come faster than they are done (default: drop them if the source is live)",
    )
    group.add_argument(
        "--wait",
        type=float,
        metavar="SECONDS",
        help="how long to retry a camera or an address (default: 0 at the start, and then without end)",
    )
    group.add_argument(
        "--source-option",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an input option of FFmpeg's, such as video_size=1280x720",
    )
    group.add_argument(
        "--format",
        choices=_FORMATS,
        help="for standard output: H.264 in mpegts (the default), or uncompressed frames in nut or y4m",
    )


@contextmanager
def _own_standard_output() -> Iterator[int]:
    """Yields a descriptor for it. Whatever any library prints meanwhile goes to standard error."""
    sys.stdout.flush()
    descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield descriptor
    finally:
        sys.stdout.flush()
        os.dup2(descriptor, 1)
        os.close(descriptor)


@contextmanager
def target_of(arguments: argparse.Namespace) -> Iterator[Path | Address]:
    """Run the whole command in the block."""
    target = address.target(arguments.output)
    if target and target.kind == "pipe":
        with _own_standard_output() as descriptor:
            yield replace(target, url=f"pipe:{descriptor}", format=_FORMATS[arguments.format or "mpegts"])
    elif arguments.format:
        raise ValueError("--format is for standard output, -o -; a suffix or an address sets any other's")
    else:
        yield target or Path(arguments.output)


def descriptor_of(pipe: Address) -> int:
    return int(pipe.url.removeprefix("pipe:"))


def source_of(arguments: argparse.Namespace, target: Path | Address) -> Address | None:
    """None if files go to files."""
    source = address.source(arguments.source)
    if source is None and isinstance(target, Address):
        path = Path(arguments.source)
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
        if not plan.is_video(path) or path.is_dir():
            raise ValueError(f"only one video can go to {target.name}, and {path} is not one")
        source = Address.of_file(path)
    if (source is None or source.kind == "file") and (
        arguments.late or arguments.wait is not None or arguments.source_option
    ):
        raise ValueError("--late, --wait and --source-option are for a camera, an address or a pipe")
    if arguments.wait is not None and not arguments.wait >= 0:
        raise ValueError(f"--wait must be 0 or more seconds, or inf, got {arguments.wait}")
    if not all("=" in option[1:] for option in arguments.source_option):
        raise ValueError("write --source-option NAME=VALUE")
    if arguments.source == address.STANDARD and os.isatty(0):
        raise ValueError("standard input is a terminal; pipe video into it")
    return replace(source, is_live=arguments.late == "drop") if source and arguments.late else source


def checked_target(source: Address, target: Path | Address) -> Path | Address:
    """In a folder, the recording is named after its source."""
    if isinstance(target, Address):
        if target.kind == "pipe" and os.isatty(descriptor_of(target)):
            raise ValueError("standard output is a terminal; pipe the video into a program or a file")
        return target
    if plan.is_folder(target):
        if target.exists() and not target.is_dir():
            raise ValueError(f"{target} is neither a folder nor named as a video; for a pipe, use -o -")
        return target / f"{source.stem}.mp4"
    if target.suffix.lower() not in _RECORDED:
        raise ValueError(
            f"live video cannot be recorded as {target.suffix}; write one of {', '.join(_RECORDED)}"
        )
    return target


def inputs_of(source: Address) -> list[Path]:
    """The file behind it, if there is one, which must not be overwritten."""
    return [Path("/dev/stdin" if source.url == "fd:" else source.name)]


class Outcome(NamedTuple):
    status: int = 0
    interrupt: KeyboardInterrupt | None = None  # the usual end, so raise it once all files have their names
    summary: str = ""


def relay(
    arguments: argparse.Namespace,
    source: Address,
    target: Path | Address | None,
    results: OutputFiles,
    render: media.Render,
    stride: int = 1,
    takes_yuv: "TakesYuv | None" = None,
) -> Outcome:
    from unitfast.live import Relay

    def work(steps: list["Step"]) -> list[np.ndarray]:
        bar.set_postfix_str(f"{job.dropped} dropped", refresh=False)
        bar.update()
        return render(media.frames_of(Path(source.name), steps))

    say, status, interrupt = partial(media.say, source.name), 0, None
    options = dict(option.split("=", 1) for option in arguments.source_option)
    with ExitStack() as stack:
        if isinstance(target, Path):
            target = stack.enter_context(results.recording(target, say))
        bar = stack.enter_context(tqdm(desc=files.printable(source.name), unit="frame", disable=None))
        job = Relay(source, target, work, say, stride, options, arguments.wait, takes_yuv)
        try:
            job.run()
        except KeyboardInterrupt as error:
            if not job.frames:
                raise
            interrupt = error
        except files.Damaged as error:
            say(error)
            status = 1
        except ValueError as error:
            raise ValueError(f"{files.printable(source.name)}: {error}") from None
    summary = f"{job.dropped} late frames dropped"
    if job.reconnections:
        summary += f", reconnected {job.reconnections} time{'s' * (job.reconnections > 1)}"
    return Outcome(status, interrupt, f"{job.frames} frames ({summary})")


def conclude(text: str, outcome: Outcome) -> int:
    try:
        print(text, flush=True)
    except OSError:  # after SIGHUP there is no terminal
        if not outcome.interrupt:
            raise
    if outcome.interrupt:
        raise outcome.interrupt
    return outcome.status
