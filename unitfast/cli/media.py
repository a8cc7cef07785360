"""Images and videos through a function and into files, past any that fail: what enhance and predict share."""

import errno
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from unitfast.cli import plan
from unitfast.io import files, images
from unitfast.io.outputs import OutputFiles
from unitfast.io.overlap import overlap

if TYPE_CHECKING:
    from unitfast.video import Step, TakesYuv


class Frame(NamedTuple):
    source: Path
    number: int | None  # in a video or a file of several pages
    pixels: Any  # upright RGB, [H, W, 3]: uint8, or for an image, uint16. `YuvPixels` if `takes_yuv`
    alpha: np.ndarray | None = None
    seconds: float | None = None  # since the first frame of a video or an animation


# It may return nothing if no pictures are saved.
Render = Callable[[list[Frame]], list[Any]]
_Stills = list[tuple[Path, images.Page]]
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def frames_of(source: Path, steps: list["Step"]) -> list[Frame]:
    return [
        Frame(source, step.number, step.pixels, None, step.seconds)
        for step in steps
        if step.pixels is not None
    ]


def say(path: Path | str, text: object) -> None:
    with suppress(OSError):  # after SIGHUP there is no terminal
        tqdm.write(f"{files.printable(path)}: {text}", file=sys.stderr)


@contextmanager
def reporting(*paths: Path) -> Iterator[None]:
    """Names the files and goes on, if the block fails through them."""
    try:
        yield
    except (OSError, ValueError, ImportError, MemoryError, RuntimeError) as error:
        lacks_memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate" in str(
            error
        )
        if isinstance(error, RuntimeError) and not lacks_memory:
            raise
        for path in paths:
            say(path, "there is not enough memory for it" if lacks_memory else error)


@contextmanager
def own_size_limit() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        yield


@dataclass
class Run:
    jobs: Mapping[Path, Path]  # a target's suffix tells whether its source is a video
    results: OutputFiles
    render: Render
    bits: int | None = None
    named_after_inputs: bool = True
    saves: bool = True
    batch: int = 1
    stride: int = 1
    takes_yuv: "TakesYuv | None" = None
    done: int = 0
    filled_the_disk: bool = False
    _notes: Counter[str] = field(default_factory=Counter)
    _paged: list[Path] = field(default_factory=list)

    def _writing(
        self, path: Path, if_interrupted: Callable[[str], object] | None = None
    ) -> AbstractContextManager[Path]:
        return self.results.writing(
            self.jobs[path], path if self.named_after_inputs else None, if_interrupted
        )

    @contextmanager
    def _reporting(self, *paths: Path) -> Iterator[None]:
        with reporting(*paths):
            try:
                yield
            except (OSError, ValueError) as error:
                causes = (error, error.__cause__)
                self.filled_the_disk |= any(getattr(cause, "errno", None) in _DISK_FULL for cause in causes)
                raise

    def _note(self, path: Path, notes: list[str]) -> None:
        """A whole survey may have one note, so only the first image is named."""
        for note in dict.fromkeys(notes):
            if not self._notes[note]:
                say(path, note)
            self._notes[note] += 1

    def _save(self, path: Path, pages: Iterator[images.Page], count: int) -> None:
        notes: list[str] = []

        def noted(page: images.Page) -> images.Page:
            notes.extend(page.metadata.notes)
            return page

        if self.saves:
            with self._writing(path) as hidden:
                notes += images.save_pages(hidden, map(noted, pages), count)
        else:
            for page in pages:
                noted(page)
        self._note(path, notes)
        self.done += 1

    def _rendered(self, stills: _Stills, number: int | None = None, seconds: float | None = None) -> _Stills:
        results = self.render(
            [Frame(path, number, page.pixels, page.metadata.alpha, seconds) for path, page in stills]
        )
        if not self.saves:
            return stills
        return [(path, page._replace(pixels=new)) for (path, page), new in zip(stills, results, strict=True)]

    def _load(self, path: Path) -> _Stills:
        """Nothing for a file that fails, or that has several pages and is put off."""
        with self._reporting(path), images.Pages.open(path, self.bits) as pages:
            if len(pages) == 1:
                return [(path, page) for page in pages]
            self._paged.append(path)
        return []

    def _stills(self, paths: list[Path]) -> None:
        def compute(stills: _Stills) -> _Stills:
            with self._reporting(*(path for path, _ in stills)):
                return self._rendered(stills)
            return []

        def write(stills: _Stills) -> None:
            for path, page in stills:
                with self._reporting(path):
                    self._save(path, iter([page]), 1)

        loaded = chain.from_iterable(map(self._load, tqdm(paths, unit="image", disable=None)))
        overlap(iter(lambda: list(islice(loaded, self.batch)), []), compute, write)

    def _pages(self, path: Path) -> None:
        def results() -> Iterator[images.Page]:
            milliseconds = 0.0
            for number, page in enumerate(pages):
                duration = page.metadata.duration
                yield self._rendered(
                    [(path, page)], number, None if duration is None else milliseconds / 1000
                )[0][1]
                milliseconds += duration or 0

        with images.Pages.open(path, self.bits) as pages:
            self._save(path, results(), len(pages))

    def _video(self, path: Path) -> None:
        from unitfast import video

        def work(steps: list["Step"]) -> list[np.ndarray]:
            return self.render(frames_of(path, steps))

        def progress(frames: int) -> None:
            bar.total = frames or None
            bar.update()

        target, hidden, note = self.jobs[path], None, partial(say, path)
        with ExitStack() as stack:
            if self.saves:
                video.check_suffixes(path, target)
                hidden = stack.enter_context(self._writing(path, note))
            bar = stack.enter_context(tqdm(desc=files.printable(Path(path.name)), unit="frame", disable=None))
            video.process(path, hidden, work, note, progress, self.stride, self.batch, self.takes_yuv)
        self.done += 1

    def run(self) -> int:
        """Returns the exit status."""
        videos = [path for path, target in self.jobs.items() if plan.is_video(target)]
        stills = [path for path, target in self.jobs.items() if not plan.is_video(target)]
        with own_size_limit():
            if stills:
                self._stills(stills)
            for path in self._paged:
                with self._reporting(path):
                    self._pages(path)
        for note, count in self._notes.items():
            if count > 1:
                print(f"{count} images in all: {note}", file=sys.stderr)
        for path in videos:
            with self._reporting(path):
                self._video(path)
        return 0 if self.done == len(self.jobs) else 1
