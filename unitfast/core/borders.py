"""Black, grey or white bars and caption strips along a picture's edges, from a few samples of each line.

Unlike the letterbox bars that `pad_value` names, these have been through a codec and may carry text.
"""

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from unitfast.io.images import upper_bytes

if TYPE_CHECKING:
    from unitfast.io.video.yuv import YuvPixels

Pixels: TypeAlias = "np.ndarray | YuvPixels"  # [H, W, 3]

_SAMPLES = 48  # along a line
_MOST_UNSEARCHED = 7  # frames in a row
_NOISE = 8
_EDGE = 3  # lines over which a codec or a resize smears the edge
_LEAST_SIDE = 8 * _EDGE
_DEEPEST, _MOST_COVERED = 0.75, 0.9  # of the picture, by one bar and by two opposite ones


class Borders(NamedTuple):
    """The depth of each bar in pixels."""

    top: int = 0
    bottom: int = 0
    left: int = 0
    right: int = 0

    def inside(self, height: int, width: int) -> tuple[slice, slice]:
        return slice(self.top, height - self.bottom), slice(self.left, width - self.right)

    def areas(self, height: int, width: int) -> list[tuple[slice, slice]]:
        rows, columns = self.inside(height, width)
        areas = (
            np.s_[: rows.start, :],
            np.s_[rows.stop :, :],
            np.s_[:, : columns.start],
            np.s_[:, columns.stop :],
        )
        return [area for area, depth in zip(areas, self, strict=True) if depth]


def _sampled(pixels: Pixels) -> Pixels:
    return pixels[:, :: max(pixels.shape[1] // _SAMPLES, 1)]


def _bytes(pixels: Pixels) -> np.ndarray:
    return upper_bytes(np.asarray(pixels))


def _distances(lines: np.ndarray, level: int) -> np.ndarray:
    """[lines, samples, 3] to [lines, samples]."""
    red, green, blue = np.abs(np.moveaxis(lines, -1, 0).astype(np.int16, order="C") - level)
    return np.maximum(np.maximum(red, green), blue)


def _bar_level(line: np.ndarray) -> int | None:
    colour = np.sort(line, 0)[len(line) // 2].tolist()
    return colour[1] if max(colour) - min(colour) <= _NOISE else None


def _depth(pixels: Pixels, known: int) -> int:
    """Of the bar at the top. Dark water is none, since it does not end in a sharp, straight edge.

    A `known` bar needs no edge, so that it outlasts a dark moment.
    """
    lines = _sampled(pixels)[: int(_DEEPEST * len(pixels)) + _EDGE, :]
    if min(pixels.shape[:2]) < _LEAST_SIDE or (level := _bar_level(_bytes(lines[1:2, :])[0])) is None:
        return 0
    distances = _distances(_bytes(lines), level)
    flat, unlike = (distances <= _NOISE).mean(1), (distances > 2 * _NOISE).mean(1)
    # Each line could be the bar's last clean one. Text may fill some of those before it.
    is_last = (flat >= 0.9) & (flat.cumsum() >= 0.7 * np.arange(1, len(flat) + 1))
    edges = np.flatnonzero(is_last[:-_EDGE] & (unlike[_EDGE:] >= 0.5))
    depth = 0
    if len(edges):
        steps = np.median(distances[edges[-1] : edges[-1] + _EDGE + 1], 1)
        depth = int(edges[-1] + np.argmax(steps >= steps[-1] / 2))
    is_still_there = known and is_last[max(known - _EDGE, 0)]
    return known if is_still_there and depth <= known + 1 else depth


def _opposite(pixels: Pixels, known_first: int, known_last: int) -> tuple[int, int]:
    first, last = _depth(pixels, known_first), _depth(pixels[::-1, :], known_last)
    return (first, last) if first + last <= _MOST_COVERED * len(pixels) else (0, 0)


def find_borders(pixels: Pixels, known: Borders) -> Borders:
    """`known` is what the frame before it had."""
    columns = pixels.swapaxes(0, 1)
    left, right = _opposite(columns, known.left, known.right)
    rows = pixels[:, left : len(columns) - right]
    top, bottom = _opposite(rows, known.top, known.bottom)
    if top or bottom:  # they may have hidden the sides' edges
        left, right = _opposite(columns[:, top : len(rows) - bottom], known.left, known.right)
    return Borders(top, bottom, left, right)


def _edge_levels(pixels: Pixels, borders: Borders) -> np.ndarray:
    """The greys of the lines on both sides of each bar's edge, with a value far from any for colour."""
    levels: list[int | None] = []
    for lines, depths in ((pixels, borders[:2]), (pixels.swapaxes(0, 1), borders[2:])):
        lines = _sampled(lines)
        for shift in (-_EDGE, _EDGE) if any(depths) else (0,):
            first, last = (max(depth + shift, 1) for depth in depths)
            levels += map(_bar_level, _bytes(lines[first :: max(len(lines) - 1 - last - first, 1), :][:2, :]))
    return np.array([-255 if level is None else level for level in levels])


class BorderWatch:
    """`find_borders` for a video. A search costs a third of a frame's enhancing, so it rests for a few
    frames after one that changed nothing, unless an edge changes its grey."""

    def __init__(self) -> None:
        self._shape: tuple[int, ...] = ()
        self._borders, self._levels, self._rest = Borders(), np.zeros(0), 0

    def __call__(self, pixels: Pixels) -> Borders:
        is_new, self._shape = pixels.shape != self._shape, pixels.shape
        if is_new or min(pixels.shape[:2]) < _LEAST_SIDE:
            self._borders, self._rest = find_borders(pixels, Borders()), 0
            return self._borders
        known, levels = self._borders, _edge_levels(pixels, self._borders)
        if self._rest and np.abs(levels - self._levels).max() <= _NOISE:
            self._rest -= 1
        else:
            self._borders, self._levels = find_borders(pixels, known), levels
            self._rest = _MOST_UNSEARCHED if self._borders == known else 0
        return self._borders
