import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import unitfast

cv2 = pytest.importorskip("cv2")
torchvision = pytest.importorskip("torchvision")
UCRT = unitfast.UCRT

PIXELS = np.random.default_rng(0).integers((0, 60, 90), (80, 200, 220), (12, 20, 3)).astype(np.uint8)


def always(**settings):
    return UCRT(1, 1, 1, **{"channel_order": "rgb", "seed": 3} | settings)


def shifts(transform, hsv, draws=400):
    """What happens to a flat colour, in HSV."""
    pixels = cv2.cvtColor(np.full((2, 2, 3), hsv, np.uint8), cv2.COLOR_HSV2RGB)
    results = [cv2.cvtColor(transform(pixels), cv2.COLOR_RGB2HSV)[0, 0] for _ in range(draws)]
    return np.array(results, int) - hsv


@pytest.mark.parametrize(
    ("hue", "lowest", "highest"),
    [(60, -4, 4), (20, -2, 4), (115, -4, 1), (18, 0, 4), (10, 0, 4), (150, -4, 0)],
)
def test_the_mean_hue_stays_among_or_moves_toward_the_underwater_hues(hue, lowest, highest):
    found = shifts(UCRT(1, 0, 0, channel_order="rgb", seed=0), (hue, 255, 255))
    assert set(found[:, 0]) == set(range(lowest, highest + 1))
    assert not found[:, 1:].any()


def test_value_shifts_half_the_time_by_up_to_30_and_is_clipped():
    found = shifts(UCRT(0, 0, channel_order="rgb", seed=0), (60, 255, 240), 2000)[:, 2]
    assert (found.min(), found.max()) == (-29, 15)
    assert 0.44 < (found != 0).mean() < 0.52


def test_saturation_shifts_by_up_to_30():
    found = shifts(UCRT(0, 1, 0, channel_order="rgb", seed=0), (60, 128, 255), 1000)
    assert (found.min(0).tolist(), found.max(0).tolist()) == ([0, -29, 0], [0, 29, 0])


def test_hue_wraps():
    hsv = np.array([[[178, 255, 255]] + [[0, 255, 255]] * 19], np.uint8)
    result = unitfast.ucrt.shift_colours(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB), (-4.5, 0, 0), "rgb")
    assert cv2.cvtColor(result, cv2.COLOR_RGB2HSV)[0, :2, 0].tolist() == [2, 4]


def test_every_kind_of_image_gets_the_same_colours_and_is_left_unchanged():
    original = PIXELS.copy()
    expected = always()(PIXELS)
    assert (expected != PIXELS).any()
    tensor, wanted = (torch.from_numpy(array).permute(2, 0, 1) for array in (PIXELS, expected))
    np.testing.assert_array_equal(always(channel_order="bgr")(PIXELS[..., ::-1])[..., ::-1], expected)
    np.testing.assert_array_equal(always(channel_order=None)(Image.fromarray(PIXELS)), expected)
    assert torch.equal(always(channel_order=None)(tensor), wanted)
    assert torch.equal(always(channel_order="bgr")(tensor.flip(0)), wanted.flip(0))
    assert torch.equal(always()(tensor / 255), wanted / 255)
    assert torch.equal(always()(torch.stack([tensor, tensor])), torch.stack([wanted, wanted]))
    np.testing.assert_array_equal(PIXELS, original)


def test_in_a_v2_pipeline_only_the_image_changes():
    tv_tensors, v2 = torchvision.tv_tensors, torchvision.transforms.v2
    target = {
        "boxes": tv_tensors.BoundingBoxes([[1, 2, 5, 6]], format="XYXY", canvas_size=(12, 20)),
        "masks": tv_tensors.Mask(torch.ones(3, 12, 20, dtype=torch.uint8)),
        "labels": torch.tensor([1]),
    }
    image, result = v2.Compose([v2.ToImage(), always()])(Image.fromarray(PIXELS), target)
    assert isinstance(image, tv_tensors.Image)
    np.testing.assert_array_equal(image.permute(1, 2, 0), always()(PIXELS))
    assert all(result[name] is target[name] for name in target)


def test_seeds():
    def stream(seed, torch_seed):
        torch.manual_seed(torch_seed)
        return shifts(always(seed=seed), (60, 128, 128), 5).tolist()

    assert stream(1, 0) == stream(1, 9) != stream(2, 0)
    assert stream(None, 0) == stream(None, 0) != stream(None, 9)


@pytest.mark.parametrize("seed", [None, 0])
def test_workers_and_epochs_do_not_repeat_each_other(seed):
    torch.manual_seed(0)
    loader = DataLoader([PIXELS] * 2, batch_size=None, num_workers=2, collate_fn=always(seed=seed))
    assert len({image.tobytes() for _ in range(2) for image in loader}) == 4


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: UCRT()(PIXELS), "channel order"),
        (lambda: UCRT(channel_order="hsv"), "'rgb' or 'bgr'"),
        (lambda: UCRT(hue_prob=50), "hue_prob"),
        (lambda: always()(PIXELS / 255), "uint8"),
        (lambda: always()(PIXELS[..., 0]), r"\[H, W, 3\]"),
        (lambda: always()(torch.from_numpy(PIXELS)), "HWC"),
        (lambda: always()(torch.full((3, 4, 4), 200.0)), r"0\.\.1"),
        (lambda: always()(Image.new("L", (4, 4))), "must be RGB"),
        (lambda: always(channel_order="bgr")(Image.fromarray(PIXELS)), "is RGB"),
    ],
)
def test_bad_input_names_the_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@pytest.mark.slow
def test_the_core_and_the_command_line_need_no_extra():
    script = """
import sys
sys.modules.update(dict.fromkeys(["cv2", "torchvision", "ultralytics", "transformers", "yaml"]))
import unitfast.cli
unitfast.cli.main(["train", "--data", "d", "-o", "run"])
unitfast.cli.main(["val", "--data", "d", "--weights", "w"])
unitfast.UCRT
"""
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert errors.count("pip install '.[yolo]'") == 2
    assert "pip install '.[ucrt]'" in errors
