"""Frames from all through a video, in a time that does not grow with its length."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import av
import numpy as np

from unitfast.io.video.reader import Reader

_MOST_STRIDE = 3  # beyond it, seeking is cheaper than decoding every frame


def _frames(reader: Reader, stride: int, count: int) -> Iterator[np.ndarray]:
    return islice(
        (np.asarray(step.pixels) for step in reader.steps(stride) if step.pixels is not None), count
    )


def _by_key_frame(reader: Reader, times: list[int]) -> list[list[int]]:
    """The times, grouped by the key frame that a seek to them leads to. Nothing is decoded."""
    groups = defaultdict(list)
    for time in times:
        with suppress(av.FFmpegError, StopIteration):
            reader._container.seek(time)
            key = next(packet for packet in reader._container.demux(reader.stream) if packet.is_keyframe)
            groups[key.pts, key.pos].append(time)
    return list(groups.values())


def spread(path: Path, count: int) -> Iterator[np.ndarray]:
    """Up to `count` upright RGB frames, in no order. A long video gives key frames and those that follow."""
    try:
        with Reader.open(path) as reader:
            start, duration = reader._container.start_time or 0, reader._container.duration or 0
            frames = reader.declared_frames or round(duration / av.time_base * reader._rate)
            if frames <= _MOST_STRIDE * count or not duration:
                yield from _frames(reader, -(-frames // count) or _MOST_STRIDE, count)
                return
            yield from _frames(reader, 1, 1)  # a video that gives none is an error
            groups = _by_key_frame(reader, [start + duration * index // count for index in range(1, count)])
        for index in np.random.default_rng(0).permutation(len(groups)):
            with suppress(av.FFmpegError, ValueError), Reader.open(path) as reader:  # damage costs one group
                reader._container.seek(groups[index][0])
                yield from _frames(reader, _MOST_STRIDE, len(groups[index]))
    except av.FFmpegError as error:
        raise ValueError(f"FFmpeg: {error.strerror}") from error
