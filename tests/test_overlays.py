"""The shipped weights under overlays, the bars that `enhance` leaves out, and its factor by size."""

import io

import numpy as np
import pytest
import torch
from overlaid import frames, gain_and_clipping, plainly, under_overlays
from PIL import Image

from unitfast import Steady, UnitModule
from unitfast.cli.demo import draw_scene
from unitfast.core.borders import Borders, find_borders
from unitfast.io.images import as_bytes

SCENE = as_bytes(draw_scene()).movedim(0, -1).contiguous().numpy()
SMALL = SCENE[::4, ::4].copy()


@pytest.fixture(scope="module")
def module():
    return UnitModule.pretrained()


def assert_overlay_proof(enhance, pictures):
    gain, clipped = np.mean([gain_and_clipping(pixels, enhance(pixels)) for pixels in pictures], 0)
    assert gain >= 1.5
    assert clipped < 0.02
    found = np.abs([list(under_overlays(enhance, pixels).values()) for pixels in pictures])
    assert found[..., 1].mean(0).max() < 0.02
    return found[..., 0]


def test_a_drawn_scene_keeps_its_gain(module):
    assert assert_overlay_proof(module.enhance, [SCENE]).max() < 0.05


def test_real_frames_keep_their_gain(module, shared):
    pictures = frames(sorted(shared("data/uodd/images/val").iterdir())[::46])
    assert assert_overlay_proof(module.enhance, pictures).max() < 0.05
    assert assert_overlay_proof(plainly(module), pictures).mean(0).max() < 0.05


def test_t_is_steady_under_noise_and_drift(module):
    noise = np.random.default_rng(0).normal(0, 2, (8, 240, 300, 3))
    clip = np.stack([SCENE[::2, ::2][:, step : step + 300] for step in range(8)]) + noise
    with torch.no_grad():
        t = module.predict(torch.from_numpy(clip.clip(0, 255)).byte().movedim(-1, 1), show=True)[1]
    assert t.mean((2, 3)).diff(dim=0).abs().max() < 0.005


def barred(pixels, bars, level=0):
    return np.pad(pixels, [bars[:2], bars[2:], (0, 0)], constant_values=level)


@pytest.mark.parametrize("level", [0, 16, 40, 114, 235, 255])
@pytest.mark.parametrize(
    "bars", [Borders(left=60, right=60), Borders(bottom=20), Borders(30, 30, 9, 40), Borders(right=300)]
)
@pytest.mark.parametrize("colour", [False, True])
def test_bars_change_nothing_inside_them(module, bars, level, colour):
    expected = barred(module.enhance(SMALL, colour=colour), bars, level)
    assert np.array_equal(module.enhance(barred(SMALL, bars, level), colour=colour), expected)


def test_bars_are_found_through_a_codec_and_under_text():
    pixels, file = barred(SCENE, Borders(bottom=50, left=83)), io.BytesIO()
    pixels[495:510, 100:400:3] = 255
    Image.fromarray(pixels).save(file, "JPEG", quality=75)
    assert np.abs(np.subtract(find_borders(np.array(Image.open(file)), Borders()), (0, 50, 83, 0))).max() <= 1


def test_dark_water_is_no_bar(shared):
    fading = (SCENE * np.linspace(-0.5, 1, 480).clip(0)[:, None, None]).astype(np.uint8)
    photos = [np.array(Image.open(path).convert("RGB")) for path in shared("data/unpaired").glob("*/*")]
    for pixels in (fading, np.zeros_like(SCENE), *photos):
        assert max(find_borders(pixels, Borders())) <= 3  # some photos have a dark line at an edge


def test_a_mono_cameras_water_is_no_bar(shared):
    paths = [*shared("data/unpaired").glob("*/*"), *sorted(shared("data/uodd/images/val").iterdir())[::8]]
    for path in paths:
        assert max(find_borders(np.array(Image.open(path).convert("L").convert("RGB")), Borders())) <= 3, path


def test_opposite_bars_never_overlap(module):
    pixels = np.zeros_like(SMALL)
    pixels[:, 60:65] = pixels[:, 95:100] = SMALL[:, :5]
    assert find_borders(pixels, Borders()) == Borders()
    assert module.enhance(pixels, colour=True).shape == pixels.shape


def test_a_videos_bars_outlast_a_dark_moment():
    bars, steady = Borders(left=40, right=40), Steady()
    assert [steady.borders(barred(pixels, bars)) for pixels in (SMALL, SMALL // 64)] == [bars, bars]
    assert steady.borders(np.ascontiguousarray(SCENE[:120, :240])) == Borders()


def test_bars_that_appear_in_grey_water_are_found():
    water, bars, steady = SMALL[..., 1:2].repeat(3, 2), Borders(left=40), Steady()
    black, dark = np.zeros_like(water), barred(water, Borders(10, 10, 10, 10))
    assert [steady.borders(pixels) for pixels in (water, water, water)] == [Borders()] * 3
    assert steady.borders(barred(water, bars)) == bars  # at once, since an edge changed
    steady = Steady()
    assert [steady.borders(pixels) for pixels in (black, black, *8 * [dark])][-1] == (10, 10, 10, 10)


@pytest.mark.parametrize("depth", [0, 12, 30])
def test_a_videos_bars_change_with_the_cut(depth):
    def frame(rows):
        return barred(SCENE[: 200 - 2 * rows, :300], Borders(rows, rows))

    steady = Steady()
    found = [steady.borders(frame(rows)).top for rows in (20, 20, 20, depth)]
    assert found == [20, 20, 20, depth]


def test_a_batch_with_unlike_bars(module):
    batch = np.stack([barred(SMALL, Borders(left=40)), barred(SMALL, Borders(right=40))])
    assert np.array_equal(module.enhance(batch), [module.enhance(pixels) for pixels in batch])


def test_the_factor_follows_the_size_until_one_is_set(module, tmp_path):
    sizes = [(300, 400), (480, 640), (720, 1280), (1080, 1920), (2160, 3840)]
    assert [module.downscale_for(*size) for size in sizes] == [1, 2, 4, 8, 8]
    fixed = UnitModule.pretrained(downscale=2)
    assert np.array_equal(module.enhance(SCENE), fixed.enhance(SCENE))
    assert (module.downscale, fixed.downscale_for(2160, 3840)) == (1, 2)
    module.save_checkpoint(tmp_path / "w.safetensors")
    assert UnitModule.from_checkpoint(tmp_path / "w.safetensors").working_size == module.working_size


@pytest.mark.parametrize("size", [0, True, 300.5, "300"])
def test_a_bad_working_size_is_named(size):
    with pytest.raises(ValueError, match="working_size must be"):
        UnitModule().working_size = size
