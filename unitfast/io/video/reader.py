"""A video's upright frames and its sound, in order and on rising timestamps, past any damage."""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from unitfast.io import images
from unitfast.io.video.damage import Damage
from unitfast.io.video.fields import Deinterlacer
from unitfast.io.video.footage import Footage, Step, TakesYuv, describe, fraction
from unitfast.io.video.packets import Log, Packets, Relay, logged_errors
from unitfast.io.video.timing import Clock, Timeline
from unitfast.io.video.yuv import YuvPixels

_MOST_WAITING_PACKETS = 256
_USUAL_RATE, _CLOCK_RATE = 25, 1000  # a second
# Some decoders, such as HEVC's and JPEG's, do not flag a frame that they could not finish.
_SPOILT = re.compile(
    r"error (y=|count|dc|parsing NAL)|overread|outside the valid range|MAX_BIN|not find ref|damaged", re.I
)
# PyAV 17 raises on a tag that is not UTF-8.
ANY_TAGS: dict[str, Any] = (
    {"metadata_errors": "replace"} if hasattr(InputContainer, "metadata_errors") else {}
)


class NoFramesError(ValueError):
    pass


class _Turn(NamedTuple):
    """What a player does to a stored frame."""

    transposed: bool = False
    down: int = 1
    across: int = 1

    @classmethod
    def of(cls, frame: av.VideoFrame) -> "_Turn":
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls()
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        transposed = abs(b) > abs(a)
        down, across = (b, c) if transposed else (d, a)
        return cls(transposed, -1 if down < 0 else 1, -1 if across < 0 else 1)

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        return (pixels.swapaxes(0, 1) if self.transposed else pixels)[:: self.down, :: self.across]


def _timecode(track: av.stream.Stream) -> str | None:
    return track.metadata.get("timecode") if track.type == "data" else None


def _is_kept_as_tags(track: av.stream.Stream) -> bool:
    """MP4 has tracks for timecode and chapters. Its demuxer turns the latter off once it has read them."""
    return bool(_timecode(track)) or (track.type == "data" and track.discard == av.stream.Discard.all)


class Reader:
    """`footage` is there once `steps` has given a step; `damage` and `notes` grow until the last."""

    footage: Footage

    def __init__(
        self, container: InputContainer, log: Log, relay: Relay | None = None, is_joined: bool = False
    ) -> None:
        """`is_joined` is for live video, which starts anywhere between two key frames."""
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            raise NoFramesError("it holds no video that can be decoded")
        images.check_size(stream.codec_context.width, stream.codec_context.height)
        if stream.name == "h264":  # with slice threads, its decoder neither patches nor flags damage
            stream.codec_context.thread_count = 1
        self._container, self.stream = container, stream
        self._tick = fraction(stream.time_base)
        self._rate = fraction(stream.guessed_rate or stream.average_rate or _USUAL_RATE)
        if relay and self._rate >= _CLOCK_RATE:  # too few frames have come for FFmpeg to tell
            self._rate = Fraction(_USUAL_RATE)
        self._is_joined, self._is_piped = is_joined, (container.size or 0) <= 0
        self._interval = max(round(1 / (self._rate * self._tick)), 1)
        self._deinterlacer, self._to_rgb = Deinterlacer(), VideoReformatter()
        self._start: int | None = None
        self.declared_frames = stream.frames
        self.damage = Damage(self._rate)
        self._packets = Packets(container, stream, self.damage, log, relay)
        end = ((container.start_time or 0) + (container.duration or inf)) / av.time_base
        timeline = Timeline(-inf if is_joined else end)  # a sender that restarts may leap to any time
        self._clocks = {
            track.index: Clock(timeline, fraction(track.time_base))
            for track in (stream, *container.streams.audio)
        }

    @classmethod
    @contextmanager
    def open(cls, path: Path) -> Iterator["Reader"]:
        with logged_errors() as log:
            try:
                # An absolute path, since FFmpeg reads a name such as "pipe:1.mp4" as an address.
                container = av.open(str(path.absolute()), "r", **ANY_TAGS)
            except av.InvalidDataError as error:
                if any("moov atom" in text for _, _, text in log):
                    raise ValueError("its index is missing: it is cut short, or not an MP4 or MOV") from error
                raise
        with container:
            yield cls(container, log)

    @property
    def has_begun(self) -> bool:
        return self._start is not None

    def notes(self) -> list[str]:
        """What a result lacks."""
        others = [track for track in self._container.streams if track.index not in self._clocks]
        notes = [f"{describe(track)} is left out" for track in others if not _is_kept_as_tags(track)]
        return notes + ["the interlaced frames are deinterlaced"] * self._deinterlacer.was_needed

    def _timed_sound(self, packet: av.Packet) -> av.Packet:
        millisecond = round(1 / (1000 * fraction(packet.time_base))) + 1  # no container's clock is coarser
        duration = packet.duration or 20 * millisecond
        # Half steps let sound that overlaps catch up with the picture.
        least_step = max(duration // 2, millisecond)
        clock = self._clocks[packet.stream_index]
        packet.pts = packet.dts = clock.place(packet.pts, duration, least_step)
        if clock.has_skipped:
            self.damage.sound_gap()
        return packet

    def _decode(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        try:
            with logged_errors(any_thread=True) as log:
                frames = self.stream.decode(packet)
        except av.FFmpegError:
            self.damage.notice().refused += 1
            return []
        if any(name == self.stream.name and _SPOILT.search(text) for _, name, text in log):
            self.damage.notice().spoilt += 1
        return frames

    def _decoded(self) -> Iterator[av.Packet | av.VideoFrame]:
        # AVI numbers its frames in decoding order, and FFmpeg's guess at the other can be out of order.
        slots: deque[int | None] | None = deque() if self._container.format.name == "avi" else None

        def frames(packet: av.Packet | None) -> Iterator[av.VideoFrame]:
            for frame in self._decode(packet):
                frame.pts = slots.popleft() if slots else frame.pts
                yield frame

        for packet in self._packets:
            if packet.stream_index == self.stream.index:
                if slots is not None:
                    slots.append(packet.dts)
                yield from frames(packet)
            elif packet.stream_index in self._clocks:
                yield self._timed_sound(packet)
        yield from frames(None)

    def _begin(self, first: av.VideoFrame, start: int) -> None:
        container, stream = self._container, self.stream
        images.check_size(first.width, first.height)
        if self._is_joined:
            self.damage.forget()
        self._start, self._turn, self._size = start, _Turn.of(first), (first.width, first.height)
        aspect = fraction(stream.sample_aspect_ratio) if stream.sample_aspect_ratio else None
        timecode = next(filter(None, map(_timecode, container.streams)), None)
        self.footage = Footage(
            self._tick,
            self._rate,
            start,
            1 / aspect if aspect and self._turn.transposed else aspect,
            first.colorspace,
            first.color_primaries,
            first.color_trc,
            dict(container.metadata),
            ({"timecode": timecode} if timecode else {}) | stream.metadata,
            container.chapters(),
            container.streams.audio,
        )

    def _numbered(self) -> Iterator[av.Packet | tuple[int, av.VideoFrame]]:
        """Sound packets, and progressive frames whose times count from the first."""
        clock, number = self._clocks[self.stream.index], 0
        numbers: deque[int] = deque()
        for item in self._decoded():
            if isinstance(item, av.Packet):
                yield item
                continue
            item.duration = item.duration or self._interval
            time = clock.place(item.pts, self._interval, self._interval)
            if self._start is None:
                self._begin(item, time)
            item.pts = time = time - self.footage.start
            number += self.damage.frame(float(time * self._tick), item.is_corrupt, clock.has_joined)
            numbers.append(number + self._packets.skipped)
            number += 1
            yield from ((numbers.popleft(), frame) for frame in self._deinterlacer.push(item))
        yield from ((numbers.popleft(), frame) for frame in self._deinterlacer.push(None))
        if self._start is None:
            if "mp4" in self._container.format.name and self.declared_frames and self._is_piped:
                raise NoFramesError("an MP4 or MOV with its index at the end cannot be piped; name the file")
            raise NoFramesError("the video holds no frames that can be decoded")
        if unplaced := self._packets.unplaced_losses():
            self.damage.unplaced = unplaced
            return
        declared = self._packets.declared_end() - float(self._start * self._tick)
        self.damage.end(self._packets.is_cut(float(1 / self._rate)), declared)

    def _pixels(self, frame: av.VideoFrame, takes_yuv: TakesYuv | None) -> np.ndarray | YuvPixels:
        is_as_shown = self._turn == _Turn() and self._size == (frame.width, frame.height)
        if takes_yuv and is_as_shown and YuvPixels.can_hold(frame) and takes_yuv(frame.height, frame.width):
            return YuvPixels(frame)
        rgb = self._to_rgb.reformat(frame, *self._size, "rgb24", src_color_range=frame.color_range, threads=1)
        return self._turn.apply(rgb.to_ndarray())

    def steps(self, stride: int = 1, takes_yuv: TakesYuv | None = None) -> Iterator[Step]:
        """With the frames whose numbers are multiples of `stride`."""
        sound = []
        for item in self._numbered():
            if isinstance(item, av.Packet):
                sound.append(item)
                if len(sound) < _MOST_WAITING_PACKETS or self._start is None:
                    continue
                yield Step(sound)
            else:
                number, frame = item
                if number % stride:
                    continue
                time, duration = frame.pts or 0, frame.duration * stride
                pixels = self._pixels(frame, takes_yuv)
                yield Step(sound, pixels, number, time, duration, float(time * self._tick))
                del frame, pixels
            sound = []
        yield Step(sound)
