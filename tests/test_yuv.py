"""Video frames that `enhance` keeps in YUV, against the reference and against the way through RGB."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from clips import av, distance, play, record, scene

from unitfast import Steady, UnitModule, frames, video
from unitfast.cli import main
from unitfast.core.borders import Borders, find_borders
from unitfast.io.video.yuv import YuvPixels

BT709, UNSPECIFIED, BT601, BT2020 = 1, 2, 6, 9
LIMITED, FULL = 1, 2


def as_yuv(rgb, matrix=BT709, levels=LIMITED):
    frame = av.VideoFrame.from_ndarray(rgb, "rgb24")
    frame.colorspace = matrix
    frame = frame.reformat(format="yuv420p", dst_color_range=levels)
    frame.colorspace, frame.color_range = matrix, levels
    return YuvPixels(frame)


def textured(height, width):
    """Within the gamut, but its J is not."""
    coarse = torch.rand(1, 3, height // 9 + 2, width // 9 + 2)
    picture = 0.15 + 0.7 * F.interpolate(coarse, (height, width), mode="bicubic").clamp(0, 1)[0]
    return (255 * picture).permute(1, 2, 0).byte().contiguous().numpy()


def through(matrix, planes):
    matrix = torch.from_numpy(matrix).double()
    return torch.einsum("ck,khw->chw", matrix[:, :3], planes) + matrix[:, 3, None, None]


@pytest.fixture
def on_cpu(device):
    if not UnitModule().active_backend(device).startswith("cpu"):
        pytest.skip("only the CPU's kernels read YUV")


@pytest.mark.parametrize("levels", [LIMITED, FULL])
@pytest.mark.parametrize("matrix", [BT709, UNSPECIFIED, BT601, BT2020])
def test_colours_are_those_that_ffmpeg_shows(matrix, levels):
    colours = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    pixels = as_yuv(colours.repeat(16, 0).repeat(16, 1), matrix, levels)
    assert np.abs(np.asarray(pixels)[8::16, 8::16].astype(int) - colours).max() <= 2


def test_slices_are_an_arrays():
    pixels = as_yuv(textured(40, 58))
    for view in (
        lambda x: x[3:31, ::7],
        lambda x: x[::-1, :][:9, 5:],
        lambda x: x.swapaxes(0, 1)[::-1, 1:36][1:2, ::3],
    ):
        assert view(pixels).shape == view(np.asarray(pixels)).shape
        assert np.array_equal(view(pixels), view(np.asarray(pixels)))


@pytest.mark.parametrize("strength", [1, 0.4])
@pytest.mark.parametrize(
    ("factor", "height", "width"),
    [(2, 2, 2), (2, 38, 70), (4, 64, 96), (4, 70, 134), (8, 128, 64), (8, 6, 6)],
)
def test_frames_are_the_references_rounded(on_cpu, factor, height, width, strength):
    pixels = as_yuv(textured(height, width))
    found = frames.enhance(UnitModule.pretrained(downscale=factor), pixels, Steady(), strength=strength)

    luma, *chroma = (torch.from_numpy(plane).double() for plane in pixels.planes)
    planes = [luma, *(plane.repeat_interleave(2, 0).repeat_interleave(2, 1) for plane in chroma)]
    image = through(pixels.to_rgb, torch.stack(planes))
    _, t, _ = UnitModule.pretrained(downscale=factor, backend="reference").double().predict(image, show=True)
    light = F.avg_pool2d(image, factor, ceil_mode=True).mean((1, 2), keepdim=True)
    luma, *chroma = through(pixels.to_yuv, image.lerp((image - light) / t + light, strength).clamp(0, 1))
    expected = [luma, *(F.avg_pool2d(plane[None], 2)[0] for plane in chroma)]
    for plane, levels in zip(found.planes, expected, strict=True):
        assert np.abs(plane - levels.detach().numpy()).max() < 0.51


def test_threads_change_no_bit(on_cpu):
    pixels, module, before = (
        as_yuv(textured(200, 320)),
        UnitModule.pretrained(downscale=2),
        torch.get_num_threads(),
    )
    results = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(frames.enhance(module, pixels, Steady(), colour=True).frame.to_ndarray())
    finally:
        torch.set_num_threads(before)
    assert np.array_equal(*results)


@pytest.mark.parametrize("depth", [12, 13])
def test_bars_are_kept_and_stay_out_of_the_picture(depth):
    module, picture = UnitModule.pretrained(downscale=2), textured(96, 128)
    picture[:depth] = picture[-depth:] = picture[:, :20] = 0
    pixels = as_yuv(picture)
    assert find_borders(pixels, Borders()) == (depth, depth, 20, 0)
    found = frames.enhance(module, pixels, Steady())

    rows = slice(depth + depth % 2, -depth - depth % 2)
    alone = YuvPixels(av.VideoFrame(108, len(picture[rows]), "yuv420p"))
    alone.to_rgb, alone.to_yuv = pixels.to_rgb, pixels.to_yuv
    insides = [np.s_[rows, 20:], *2 * [np.s_[rows.start // 2 : rows.stop // 2, 10:]]]
    for target, plane, inside in zip(alone.planes, pixels.planes, insides, strict=True):
        target[:] = plane[inside]
    alone = frames.enhance(module, alone, Steady())
    for plane, given, part, inside in zip(found.planes, pixels.planes, alone.planes, insides, strict=True):
        expected = given.copy()
        expected[inside] = part
        assert np.array_equal(plane, expected)


@pytest.mark.parametrize("flags", [[], ["--colour"]])
@pytest.mark.parametrize(
    ("name", "codec", "form", "matrix", "levels"),
    [
        ("a.mp4", "libx264", "yuv420p", BT709, LIMITED),
        ("a.mp4", "libx264", "yuvj420p", BT709, FULL),
        ("a.mkv", "libx264", "yuv420p", UNSPECIFIED, LIMITED),
        ("a.avi", "libx264", "yuv420p", BT709, LIMITED),  # whose result is MPEG-4, which has no matrix
    ],
)
def test_the_command_gives_the_pictures_of_rgb(
    tmp_path, monkeypatch, flags, name, codec, form, matrix, levels
):
    def tag(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, levels

    source = record(tmp_path / name, [scene(i) for i in range(4)], codec=codec, prepare=tag, pix_fmt=form)
    taken, usual = [], frames.enhance
    monkeypatch.setattr(frames, "enhance", lambda *x, **named: taken.append(named) or usual(*x, **named))
    target = tmp_path / f"enhanced-{name}"
    assert main(["enhance", str(source), "-o", str(target), "--downscale", "2", *flags]) == 0
    assert len(taken) == 4

    module, steady = UnitModule.pretrained(downscale=2), Steady()
    with video.Reader.open(source) as reader:
        given = np.stack([np.asarray(x.pixels) for x in reader.steps(1, lambda *_: True) if x.pixels])
    expected = module.enhance(given, colour=bool(flags), steady=steady)
    assert distance(play(target)[0], expected) < 3 < distance(given, expected) / 2


def test_frames_that_need_turning_or_have_another_form_come_in_rgb(tmp_path):
    full_chroma = record(tmp_path / "a.mp4", pix_fmt="yuv444p")
    turned = record(tmp_path / "b.mp4", prepare=lambda stream: stream.set_display_rotation(180))
    for source in (full_chroma, turned):
        with video.Reader.open(source) as reader:
            assert isinstance(next(reader.steps(1, lambda *_: True)).pixels, np.ndarray)
