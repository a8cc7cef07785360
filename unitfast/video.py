"""A video file's frames through a function and into another file, with their timing and sound."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from pathlib import Path

import numpy as np

from unitfast.core.extras import needs_extra
from unitfast.io import files
from unitfast.io.files import Damaged
from unitfast.io.overlap import overlap

with needs_extra("video"):
    import av

    from unitfast.io.video.damage import clock_time
    from unitfast.io.video.footage import Footage, Step, TakesYuv
    from unitfast.io.video.reader import NoFramesError, Reader
    from unitfast.io.video.writer import Writer
    from unitfast.io.video.yuv import YuvPixels

__all__ = [
    "Damaged",
    "Footage",
    "NoFramesError",
    "Reader",
    "Step",
    "TakesYuv",
    "Writer",
    "check_suffixes",
    "losses",
    "process",
    "transform",
]

# These keep any timing. The others are written only from their own kind.
_FREELY_TIMED = (".m4v", ".mkv", ".mov", ".mp4", ".webm")

Work = Callable[[list[Step]], Iterable[np.ndarray | YuvPixels]]


def check_suffixes(source: Path, target: Path) -> None:
    if target.suffix.lower() not in (*_FREELY_TIMED, source.suffix.lower()):
        raise ValueError(f"{target.suffix} may not keep the timing; write one of {', '.join(_FREELY_TIMED)}")


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise ValueError(f"FFmpeg: {error.strerror}") from error


def losses(reader: Reader, writer: Writer | None) -> str:
    texts = [str(reader.damage)] if reader.damage else []
    if writer and writer.bad_sound:
        first, last = map(clock_time, (writer.bad_sound[0], writer.bad_sound[-1]))
        where, count = f"at {first}" if first == last else f"from {first} to {last}", len(writer.bad_sound)
        texts.append(f"damaged sound {where} ({count} packet{'s' * (count > 1)} lost)")
    return "; ".join(texts)


def process(
    source: Path,
    target: Path | None,
    work: Work,
    note: Callable[[str], object],
    progress: Callable[[int], object],
    stride: int = 1,
    batch: int = 1,
    takes_yuv: TakesYuv | None = None,
) -> None:
    """Gives `work` every `stride`th frame, `batch` at a time, and writes what it returns to `target` itself.

    `note` is told what the result lacks. After `Damaged` or Ctrl-C, the file plays if it exists.
    """
    with _plain_errors(), Reader.open(source) as reader, ExitStack() as stack:
        steps = reader.steps(stride, takes_yuv)
        steps = chain(iter([next(steps)]), steps)  # the first frame completes `reader.footage`
        writer = stack.enter_context(Writer.create(target, reader.footage)) if target else None

        def compute(group: list[Step]) -> list[Step]:
            frames = [step for step in group if step.pixels is not None]
            for _ in frames:
                progress(-(-reader.declared_frames // stride))
            results = iter(work(frames) if frames else ())
            return [
                step if step.pixels is None else step._replace(pixels=next(results, None)) for step in group
            ]

        def write(group: list[Step]) -> None:
            while writer and group:
                writer.write(group.pop(0))  # so that the writer can let go of the pixels

        overlap(iter(lambda: list(islice(steps, batch)), []), compute, write)
        for text in reader.notes() + writer.notes if writer else ():
            note(text)
    if lost := losses(reader, writer):
        raise Damaged(lost)


def transform(
    source: Path,
    target: Path,
    function: Callable[[np.ndarray], np.ndarray],
    progress: Callable[[int], object] = lambda frames: None,
) -> None:
    """`function` takes and returns upright uint8 RGB frames, [H, W, 3].

    `progress` is called for each frame, with the number that the file declares, or 0. A track that is left
    out or converted gives a warning. A damaged source gives what can be read of it, and then `Damaged`.
    """
    check_suffixes(source, target)

    def work(steps: list[Step]) -> list[np.ndarray]:
        return [function(np.asarray(step.pixels)) for step in steps if step.pixels is not None]

    with files.replacing(target) as partial, files.kept_if_interrupted(partial, target, warnings.warn):
        try:
            process(source, partial, work, warnings.warn, progress)
            files.flush(partial)  # it can take long, so is done where Ctrl-C keeps the file
        except Damaged as error:
            files.flush(partial)
            kept = files.keep_partial(partial, target) if target.exists() else partial.rename(target)
            raise Damaged(f"{error}. The rest is in {kept}") from None
