"""Frames and sound into a container, with the source's timing and tags."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter

from unitfast.io.address import Address
from unitfast.io.video.footage import UNSPECIFIED, Footage, Step, describe, fraction
from unitfast.io.video.sound import Sound
from unitfast.io.video.yuv import YuvPixels

_RGB_MATRIX, _BT709_MATRIX = 0, 1
_H264 = "libx264", {"crf": "18", "preset": "veryfast", "tune": "zerolatency"}  # lookahead takes 400 MB at 4K
# A thread for each frame keeps the cores busier than one for each slice, but holds that many more frames.
_MOST_PIXELS_IN_TURNS = 1920 * 1200
_MP4 = ("mp4", "mov", "ipod")
_FINE_QUANTISER = {"qmin": "2", "qmax": "2"}
# By container. The older ones cannot carry H.264's timestamps.
_CODECS = {
    "webm": ("libvpx-vp9", {"crf": "20", "cpu-used": "5", "row-mt": "1"}),
    "avi": ("mpeg4", _FINE_QUANTISER),
    "asf": ("mpeg4", _FINE_QUANTISER),
    "mpeg": ("mpeg2video", _FINE_QUANTISER),
    "nut": ("rawvideo", {}),
    "yuv4mpegpipe": ("rawvideo", {}),
}
_LIVE_CODECS = {
    "libx264": {"preset": "superfast"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "lag-in-frames": "0"},
}
# A recording then plays up to its last second even after a power cut. Closing it makes an ordinary MP4.
# With `delay_moov` or `empty_moov`, the muxer would refuse a transport stream's AAC.
_LIVE_MP4 = "hybrid_fragmented+frag_keyframe"
_LIVE_MUXERS = {
    "matroska": {"cluster_time_limit": "1000"},
    "webm": {"cluster_time_limit": "1000"},
    "mpegts": {"omit_video_pes_length": "0"},  # a receiver need not wait for the next frame to see the end
    "rtsp": {"rtsp_transport": "tcp"},
}
# These tell of the source's encoding, and would be false of the result's.
_OUTDATED = re.compile(
    r"(encoder|vendor_id|duration|bps|number_of_\w+|_statistics_\w+|\w+_brands?|minor_version)(-\w+)?", re.I
)
# Any other tag needs MP4's free-form list, which fewer players read.
_MP4_HAS_A_PLACE = re.compile(
    r"(title|artist|album|comment|copyright|date|description|genre|location|creation_time|timecode)(-\w+)?",
    re.I,
)


def _current(tags: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in tags.items() if not _OUTDATED.fullmatch(name)}


def _of_track(tags: Mapping[str, str]) -> dict[str, str]:
    """FFmpeg reads an MP4 track's title as its name, and writes only a title."""
    return ({"title": tags["name"]} if "name" in tags else {}) | _current(tags)


def _muxer_options(container: OutputContainer, footage: Footage) -> dict[str, str]:
    if container.format.name == "mpegts":
        # Only the Blu-ray form has a type for LPCM; the plain one would hold it as unreadable data.
        has_lpcm = any(track.name == "pcm_bluray" for track in footage.sound)
        return {"mpegts_m2ts_mode": "1"} if has_lpcm else {}
    if container.format.name in _MP4:
        all_fit = all(map(_MP4_HAS_A_PLACE.fullmatch, container.metadata))
        return {} if all_fit else {"movflags": "use_metadata_tags"}
    return {}


def _live_options(container: OutputContainer, is_file: bool) -> dict[str, str]:
    # The muxer holds frames back for this many microseconds while it waits for their sound.
    options = {"flush_packets": "1", "max_interleave_delta": "1000000" if is_file else "1"}
    if container.format.name in _MP4:
        return options | {
            "movflags": f"{_LIVE_MP4}+{container.container_options.get('movflags', '')}".rstrip("+")
        }
    return options | _LIVE_MUXERS.get(container.format.name, {})


class Writer:
    """The first frame sets the size."""

    def __init__(self, container: OutputContainer, footage: Footage, is_live: bool = False) -> None:
        self._container, self._footage, self._is_live = container, footage, is_live
        self._to_yuv = VideoReformatter()
        self._codec, options = _CODECS.get(container.format.name, _H264)
        if is_live:  # a key frame each second, at which a receiver can join
            options = options | {"g": str(max(round(footage.rate), 1))} | _LIVE_CODECS.get(self._codec, {})
        tick = footage.tick
        if self._codec == "mpeg4":  # its clock has 16 bits
            tick = tick.limit_denominator(65535)
        elif self._codec == "mpeg2video" or container.format.name == "yuv4mpegpipe":  # these count frames
            tick = 1 / footage.rate
        stream = container.add_stream(self._codec, footage.rate, options, time_base=tick)
        assert isinstance(stream, av.VideoStream)
        self._stream, self._encoder, self._encoder_tick = stream, stream.codec_context, tick
        self._last = -1
        self._sound = {track.index: Sound(track, container) for track in footage.sound}
        self._copy_tags()
        container.container_options.update(_muxer_options(container, footage))
        self.frames = 0
        self.notes = [sound.note for sound in self._sound.values() if sound.note]
        self.bad_sound: list[float] = []  # seconds since the first frame, for each packet that was lost

    @classmethod
    @contextmanager
    def create(cls, target: Path | Address, footage: Footage, is_live: bool = False) -> Iterator["Writer"]:
        """After Ctrl-C too, the file is closed as one that plays."""
        url, format = (
            (target.url, target.format) if isinstance(target, Address) else (str(target.absolute()), None)
        )
        with av.open(url, "w", format) as container:
            writer = cls(container, footage, is_live)
            if is_live:
                container.container_options.update(_live_options(container, isinstance(target, Path)))
            try:
                yield writer
            except KeyboardInterrupt:
                writer.finish()
                raise
            writer.finish()

    def follow(self, footage: Footage) -> list[str]:
        """Goes on with the sound of a new connection. Returns notes on what is left out."""
        kept = {
            track.index
            for track in footage.sound
            if track.index in self._sound and self._sound[track.index].follow(track)
        }
        return [f"{describe(track)} is left out" for track in footage.sound if track.index not in kept]

    def _copy_tags(self) -> None:
        footage = self._footage
        self._container.metadata.update(_current(footage.file_tags))
        self._container.set_chapters(list(footage.chapters))
        self._stream.metadata.update(_of_track(footage.tags))
        for track in footage.sound:
            if (copy := self._sound[track.index].stream) is not None:
                copy.metadata.update(_of_track(track.metadata))

    def _describe(self, height: int, width: int) -> None:
        encoder, footage = self._encoder, self._footage
        encoder.width, encoder.height = width, height
        if self._codec == "libx264" and not self._is_live and width * height <= _MOST_PIXELS_IN_TURNS:
            encoder.thread_type = "FRAME"
        needs_full_chroma = self._codec == "libx264" and (width % 2 or height % 2)
        encoder.pix_fmt = "yuv444p" if needs_full_chroma else "yuv420p"
        encoder.colorspace = _BT709_MATRIX if footage.matrix == _RGB_MATRIX else footage.matrix
        if self._codec == "mpeg4":  # it does not record one
            encoder.colorspace = UNSPECIFIED
        encoder.color_primaries, encoder.color_trc = footage.primaries, footage.transfer
        encoder.color_range = ColorRange.MPEG
        if footage.aspect:
            encoder.sample_aspect_ratio = footage.aspect

    def _encode(self, frame: av.VideoFrame | None) -> None:
        """The encoder counts from the first frame, since its clock may be too coarse for the start time."""
        tick, start = self._footage.tick, self._footage.start
        for packet in self._stream.encode(frame):
            pts, dts, duration = (
                round((time or 0) * fraction(packet.time_base) / tick)
                for time in (packet.pts, packet.dts, packet.duration)
            )
            packet.time_base, packet.duration = tick, duration
            packet.pts, packet.dts = pts + start, dts + start
            self._container.mux(packet)

    def _as_frame(self, pixels: np.ndarray | YuvPixels, time: int, duration: int) -> av.VideoFrame:
        if not self.frames:
            self._describe(*pixels.shape[:2])
        if isinstance(pixels, YuvPixels):
            frame = pixels.frame
            if frame.colorspace != self._encoder.colorspace:
                frame = frame.reformat(format="rgb24", src_color_range=frame.color_range, threads=1)
        else:
            frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), "rgb24")
        frame.colorspace = self._encoder.colorspace
        size = self._encoder.width, self._encoder.height
        # Reading repeats each row of 4:2:0 chroma, so taking every other is exact, and faster than a filter.
        method = Interpolation.POINT if size == (frame.width, frame.height) else Interpolation.BILINEAR
        frame = self._to_yuv.reformat(
            frame,
            *size,
            self._encoder.pix_fmt,
            interpolation=method,
            src_color_range=frame.color_range,
            dst_color_range=ColorRange.MPEG,
            threads=1,
        )
        scale = self._footage.tick / self._encoder_tick
        frame.pts = self._last = max(round(time * scale), self._last + 1)
        frame.duration, frame.time_base = max(round(duration * scale), 1), self._encoder_tick
        return frame

    def write(self, step: Step) -> None:
        if step.pixels is not None:
            frame = self._as_frame(step.pixels, step.time, step.duration)
            step = step._replace(pixels=None)  # encoding is slow, and needs only the converted frame
            self._encode(frame)
            self.frames += 1
        for packet in step.sound:
            seconds = (packet.pts or 0) * fraction(
                packet.time_base
            ) - self._footage.start * self._footage.tick
            if (sound := self._sound.get(packet.stream_index)) and not sound.write(packet):
                self.bad_sound.append(float(seconds))

    def finish(self) -> None:
        if self.frames:
            self._encode(None)
            for sound in self._sound.values():
                sound.finish()
