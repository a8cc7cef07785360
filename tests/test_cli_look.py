"""enhance's --colour, --strength and --downscale."""

from functools import partial

import numpy as np
import pytest
from clips import distance, play, record
from PIL import Image

from unitfast import Steady, UnitModule
from unitfast.cli import main
from unitfast.io import images


def water(height, width, colour=(50, 150, 110)):
    coarse = np.random.default_rng(0).integers(-30, 30, (12, 16, 1)) + colour
    return np.array(Image.fromarray(coarse.astype(np.uint8)).resize((width, height)))


@pytest.fixture
def enhanced(tmp_path, monkeypatch):
    def run(pixels, *words):
        Image.fromarray(pixels).save("a.bmp")
        assert main(["enhance", "a.bmp", "-o", "b.bmp", *words]) == 0
        return images.load(tmp_path / "b.bmp")[0]

    monkeypatch.chdir(tmp_path)
    return run


def test_the_factor_follows_the_size_unless_it_is_set(enhanced):
    pixels = water(1080, 1920)
    expected = {factor: UnitModule.pretrained(downscale=factor).enhance(pixels) for factor in (2, 8)}
    assert not np.array_equal(expected[2], expected[8])
    assert np.array_equal(enhanced(pixels), expected[8])
    assert np.array_equal(enhanced(pixels, "--downscale", "2"), expected[2])
    UnitModule.pretrained(downscale=2).save_checkpoint("trained.safetensors")
    assert np.array_equal(enhanced(pixels, "--weights", "trained.safetensors"), expected[2])


def test_colour_and_strength(enhanced, capsys):
    pixels = water(48, 64)
    expected = UnitModule.pretrained().enhance(pixels, colour=True, strength=1.5)
    assert np.array_equal(enhanced(pixels, "--colour", "--strength", "1.5"), expected)
    assert np.array_equal(enhanced(pixels, "--colour", "--strength", "0"), pixels)
    for strength in ("-0.1", "2.1", "nan"):
        assert main(["enhance", "a.bmp", "-o", "c.bmp", "--strength", strength]) == 1
        assert "strength must be a number from 0 to 2" in capsys.readouterr().err


def test_colour_is_steady_within_a_video_and_new_for_the_next(tmp_path):
    (tmp_path / "in").mkdir()
    frames = [water(96, 128) for _ in range(30)]
    for frame in frames[21::2]:  # a red fish comes and goes
        frame[:14, :32] = 200, 90, 60
    lossless = {"codec": "ffv1", "pix_fmt": "bgr0"}
    for name in ("a.mkv", "b.mkv"):
        record(tmp_path / "in" / name, frames, **lossless)
    assert main(["enhance", str(tmp_path / "in"), "-o", str(tmp_path / "out"), "--colour"]) == 0
    first, second = (play(tmp_path / "out" / name)[0] for name in ("a.mkv", "b.mkv"))
    assert np.array_equal(first, second)
    enhance = partial(UnitModule.pretrained().enhance, np.stack(frames), colour=True)
    steady, alone = enhance(steady=Steady()), enhance()
    for index in (21, 29):
        assert distance(first[index], steady[index]) < distance(first[index], alone[index])
