"""What `enhance` carries from one frame of a video to the next."""

from collections.abc import Callable

import numpy as np

from unitfast.core.borders import BorderWatch

_CUT = 0.08  # how far a channel's mean or spread must jump, on the 0..1 scale
_CHOICES = 6  # of a transform within `frames`. Each costs about as much as enhancing a 720p frame


class Steady:
    """Pass one to every `enhance` call of a video, in order, so that colour and bars do not flicker.

    The colour follows the scene over about `frames` frames, and at once after a cut.
    """

    def __init__(self, frames: float = 25) -> None:
        if not isinstance(frames, int | float | np.number) or not 1 <= frames < float("inf"):
            raise ValueError(f"frames must be a finite number from 1 up, got {frames!r}")
        self.frames = frames
        self.borders = BorderWatch()
        self._scene = np.full(6, np.inf)
        self._transform = self._chosen = np.zeros((3, 4))
        self._seen = 0

    def colour(self, sample: np.ndarray, choose: Callable[[], np.ndarray]) -> np.ndarray:
        """Takes a frame's [3, pixels], and a function for the transform that it would get alone."""
        scene = np.concatenate([sample.mean(1), sample.std(1)])
        self._seen = 1 if np.abs(scene - self._scene).max() > _CUT else self._seen + 1
        self._scene = scene
        if (self._seen - 1) % max(self.frames // _CHOICES, 1) == 0:
            self._chosen = choose()
        share = 1 / min(self._seen, self.frames)
        self._transform = (1 - share) * self._transform + share * self._chosen
        return self._transform
