"""One connection to a source: its frames, without those that would come late."""

import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager

import av
from av.container import InputContainer

from unitfast.io.address import Address
from unitfast.io.backlog import Backlog, in_background
from unitfast.io.video.footage import Step, TakesYuv
from unitfast.io.video.inbox import Inbox
from unitfast.io.video.packets import Log, logged_errors
from unitfast.io.video.reader import ANY_TAGS, Reader

OPENING_SECONDS = 10
_SILENT_SECONDS = 3  # after which a connection counts as lost
_BLIND_SECONDS = 20  # likewise, with data but no picture. Key frames can be 10 s apart
_CLOSING_SECONDS = 0.5
_MOST_WAITING_FRAMES = 2
_PROBE = {"analyzeduration": "1000000"}  # microseconds; FFmpeg's own 5 s would delay the start
_BIG_SOCKET = {"buffer_size": str(1 << 22)}  # a key frame's datagrams come all at once
_OPTIONS = {
    "rtsp": {"rtsp_flags": "prefer_tcp", **_BIG_SOCKET},
    "udp": {"overrun_nonfatal": "1", **_BIG_SOCKET},
    "rtp": _BIG_SOCKET,
    "sdp": {"protocol_whitelist": "file,udp,rtp", **_BIG_SOCKET},
}


def _connect(address: Address, options: Mapping[str, str], seconds: float) -> tuple[InputContainer, Log]:
    options = dict(options)
    format = options.pop("format", address.format)
    defaults = _PROBE | _OPTIONS.get(address.format or address.scheme, {})
    timeout = (seconds, _SILENT_SECONDS) if address.kind == "network" else None
    with logged_errors() as log:
        return av.open(address.url, "r", format, defaults, options, timeout=timeout, **ANY_TAGS), log


class Feed(Backlog[Step]):
    """Decodes ahead. While the source is live, a frame is dropped once two newer ones wait."""

    def __init__(self, container: InputContainer, log: Log, address: Address) -> None:
        super().__init__()
        self._inbox = Inbox(address.is_live)
        self.reader = Reader(container, log, self._inbox.relay, is_joined=bool(address.is_live))
        self._inbox.video_index = self.reader.stream.index
        self._dropped, self._stride, self.was_live = 0, 1, bool(address.is_live)
        self.may_return = address.kind in ("camera", "network") and not container.duration
        self._patience = _BLIND_SECONDS if self.may_return else None

    @classmethod
    @contextmanager
    def open(
        cls, address: Address, options: Mapping[str, str], seconds: float = OPENING_SECONDS
    ) -> Iterator["Feed"]:
        """`options` are FFmpeg's. Sound packets can be used only inside the block."""
        with warnings.catch_warnings(record=True) as unused:
            warnings.simplefilter("always", UserWarning)
            container, log = in_background(lambda: _connect(address, options, seconds)).result()
        feed = None
        try:
            if wrong := [name for name in options for note in unused if repr(name) in str(note.message)]:
                raise ValueError(f"FFmpeg has no option {', '.join(wrong)} for this source")
            feed = cls(container, log, address)
            yield feed
        finally:
            if feed is None:
                container.close()
            else:
                feed._release(container)

    def _release(self, container: InputContainer) -> None:
        """A read cannot be cut short, so the container is closed when that returns."""
        self.close()
        self._inbox.close()
        wait(filter(None, [self.reading]))

        def close() -> None:
            wait(filter(None, [self._inbox.reading]))
            container.close()

        wait([in_background(close)], _CLOSING_SECONDS)

    @property
    def is_live(self) -> bool:
        return self._inbox.pace.is_live

    @property
    def dropped(self) -> int:
        return self._dropped + self._inbox.skipped // self._stride

    def _is_full(self) -> bool:
        may_drop = self.is_live and not self._inbox.has_ended
        return len(self._items) >= _MOST_WAITING_FRAMES and not may_drop

    def _add(self, step: Step) -> None:
        self.was_live |= self.is_live
        self._items.append(step)
        if len(self._items) > _MOST_WAITING_FRAMES:
            late = self._items.popleft()
            self._items[0] = self._items[0]._replace(sound=[*late.sound, *self._items[0].sound])
            self._dropped += late.pixels is not None

    def steps(self, stride: int, takes_yuv: TakesYuv | None = None) -> Iterator[Step]:
        self._stride = stride
        return self.relay(self.reader.steps(stride, takes_yuv), self._patience)
