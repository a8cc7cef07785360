"""Video from a camera, a pipe or the network through a function, and on to a file, a pipe or the network."""

import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from math import inf
from pathlib import Path

from unitfast import video  # first, since it names the extra if PyAV is missing

# isort: split
import av

from unitfast.io.address import Address
from unitfast.io.backlog import in_background
from unitfast.io.video.feed import OPENING_SECONDS, Feed
from unitfast.io.video.footage import Footage, Step
from unitfast.io.video.splice import Splice
from unitfast.io.video.writer import Writer

_RETRY_SECONDS = 0.5
_STALLED_SECONDS = 2  # for which Ctrl-C waits on a receiver that does not read


class _NoVideoError(ValueError):
    """The source may give some later."""


@contextmanager
def _reading() -> Iterator[None]:
    """FFmpeg's own messages quote the address, with its password."""
    try:
        yield
    except (av.ExitError, av.TimeoutError):
        raise _NoVideoError("no video arrives") from None
    except av.FFmpegError as error:
        raise _NoVideoError(f"cannot read it: {error.strerror}") from None


class _Outlet:
    """Encodes one frame while the next is computed."""

    def __init__(self, target: Path | Address, footage: Footage) -> None:
        self._target, self._stack = target, ExitStack()
        self._pending: Future[None] | None = None
        with self._plain_errors():
            self.writer = self._stack.enter_context(Writer.create(target, footage, is_live=True))

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            name = self._target.name if isinstance(self._target, Address) else self._target
            raise OSError(f"cannot write to {name}: {error.strerror}") from None

    def settle(self) -> None:
        with self._plain_errors():
            if self._pending:
                self._pending.result()

    def write(self, step: Step) -> None:
        self.settle()
        self._pending = in_background(lambda: self.writer.write(step))

    def wait(self) -> None:
        """Like `settle`, for when something has already gone wrong."""
        is_stream = isinstance(self._target, Address)
        wait(filter(None, [self._pending]), _STALLED_SECONDS if is_stream else None)

    def close(self) -> None:
        if not self._pending or self._pending.done():
            self._pending = in_background(self._stack.close)


@dataclass
class Relay:
    """Gives `work` every `stride`th frame that is not late, and writes what it returns to `target` itself."""

    source: Address
    target: Path | Address | None
    work: video.Work
    note: Callable[[str], object]
    stride: int = 1
    options: Mapping[str, str] = field(default_factory=dict)  # FFmpeg's, for the source
    patience: float | None = None  # seconds; by default a source is tried once, and once seen, without end
    takes_yuv: video.TakesYuv | None = None
    frames: int = field(default=0, init=False)
    reconnections: int = field(default=0, init=False)
    _dropped: int = field(default=0, init=False)
    _feed: Feed | None = field(default=None, init=False)
    _splice: Splice | None = field(default=None, init=False)
    _outlet: _Outlet | None = field(default=None, init=False)

    @property
    def dropped(self) -> int:
        return self._dropped + (self._feed.dropped if self._feed else 0)

    def _begin(self, feed: Feed, first: Step) -> Splice:
        footage = feed.reader.footage
        if self._splice:
            self.reconnections += 1
            self._splice.join(footage)
            notes = ["reconnected", *(self._outlet.writer.follow(footage) if self._outlet else ())]
        else:
            self._splice, notes = Splice(footage, first, keeps_early_sound=not self.source.is_live), []
            if self.target:
                self._outlet = _Outlet(self.target, self._splice.footage)
                notes = feed.reader.notes() + self._outlet.writer.notes
        for text in notes:
            self.note(text)
        return self._splice

    def _pass_on(self, feed: Feed, steps: Iterator[Step]) -> None:
        splice, start = None, None
        is_sent = isinstance(self.target, Address) and self.target.kind == "network"
        for step in steps:
            splice = splice or self._begin(feed, step)
            step = splice.place(step)
            if step.pixels is not None:
                step = step._replace(pixels=next(iter(self.work([step])), None))
                self.frames += 1
                if is_sent and self.source.kind == "file":  # or a recording would flood the network
                    start = start or time.monotonic() - step.seconds
                    time.sleep(max(start + step.seconds - time.monotonic(), 0))
            if self._outlet:
                self._outlet.write(step)
        if self._outlet:
            self._outlet.settle()
        if splice is None:
            raise _NoVideoError("no video arrives")

    def _connection(self, seconds: float) -> bool:
        """Runs to the end of one. Returns whether there may be another."""
        with _reading(), Feed.open(self.source, self.options, seconds) as feed:
            steps, self._feed = feed.steps(self.stride, self.takes_yuv), feed
            try:
                self._pass_on(feed, steps)
            finally:
                if self._outlet:  # it may hold this connection's sound
                    self._outlet.wait()
                self._dropped, self._feed = self.dropped, None
                if feed.was_live and feed.reader.damage and feed.reader.has_begun:
                    self.note(str(feed.reader.damage))
            writer = self._outlet.writer if self._outlet else None
            if not feed.was_live and (losses := video.losses(feed.reader, writer)):
                raise video.Damaged(losses)
            return feed.may_return

    def _connections(self) -> None:
        give_up = time.monotonic() + (self.patience or 0)
        reason = ""
        while True:
            left = give_up - time.monotonic()
            try:
                if not self._connection(min(left, OPENING_SECONDS) if left > 0 else OPENING_SECONDS):
                    return
            except (_NoVideoError, video.NoFramesError) as error:
                if self.source.kind in ("file", "pipe") or (not self._splice and time.monotonic() >= give_up):
                    raise
                if str(error) != reason:
                    self.note(f"{error}; trying again")
                reason = str(error)
            else:
                give_up, reason = time.monotonic() + (inf if self.patience is None else self.patience), ""
                self.note("the video has stopped" + "; reconnecting" * (self.patience != 0))
            if self._splice and time.monotonic() >= give_up:
                return
            time.sleep(_RETRY_SECONDS)

    def run(self) -> None:
        """However it ends, a file that was begun is closed as one that plays."""
        try:
            self._connections()
        finally:
            if self._outlet:
                self._outlet.close()
                self._outlet.wait()
        if self._outlet:
            self._outlet.settle()
