"""What passes from a reader to a writer."""

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np

from unitfast.io.video.yuv import YuvPixels

UNSPECIFIED = 2  # FFmpeg's code for a colour property that is not known
TakesYuv = Callable[[int, int], bool]  # whether frames of a height and width may come as `YuvPixels`


class Step(NamedTuple):
    sound: Sequence[av.Packet] = ()  # what the file holds before this frame
    pixels: np.ndarray | YuvPixels | None = None  # upright uint8 RGB, [H, W, 3]
    number: int = 0  # in the source, counting frames that were lost or passed over
    time: int = 0  # in ticks since the first frame
    duration: int = 0
    seconds: float = 0  # the same time


class Footage(NamedTuple):
    """A video, apart from its frames."""

    tick: Fraction  # seconds
    rate: Fraction  # frames a second
    start: int = 0  # the first frame's time, in ticks
    aspect: Fraction | None = None  # of an upright pixel
    matrix: int = UNSPECIFIED
    primaries: int = UNSPECIFIED
    transfer: int = UNSPECIFIED
    file_tags: Mapping[str, str] = {}
    tags: Mapping[str, str] = {}
    chapters: Sequence[Any] = ()
    sound: Sequence[av.AudioStream] = ()


def fraction(value: Any) -> Fraction:
    """PyAV has a rational type of its own."""
    return Fraction(value.numerator, value.denominator)


def describe(track: av.stream.Stream) -> str:
    tags = {name.lower(): text.strip() for name, text in track.metadata.items()}
    details = [track.name, *(tags.get(name) for name in ("title", "handler_name", "filename", "language"))]
    known = ", ".join(detail for detail in details if detail and detail != "und")
    return f"{track.type} track {track.index}" + (f" ({known})" if known else "")
