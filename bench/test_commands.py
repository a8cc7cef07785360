"""Whole processes, whose limit is one that only imports torch, and what a video costs after the start."""

import shutil
import subprocess
import sys
from functools import partial

import pytest
from clips import av
from footage import panning_clip, untrained_detector
from workloads import median_seconds
from yolo_step import offline_ultralytics

import unitfast
from unitfast import video
from unitfast.cli import main

FIRST_STEP = "import torch, unitfast; unitfast.UnitModule().loss(torch.rand(3, 640, 640))[0].sum().backward()"
PEAK_MEMORY = """
import re, sys, unitfast.cli, unitfast.video
kilobytes = lambda name: int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
before = kilobytes("VmRSS")
assert unitfast.cli.main(sys.argv[1:]) == 0
print((kilobytes("VmHWM") - before) * 1.024e-3)
"""
FRAMES = 120


@pytest.fixture
def run(record, tmp_path):
    def seconds(*arguments, rounds=3):
        start = partial(
            subprocess.run, [sys.executable, *arguments], cwd=tmp_path, check=True, capture_output=True
        )
        return median_seconds(start, rounds)

    def measure(group, *arguments, rounds=3):
        record(f"{group}, s", "ours", seconds(*arguments, rounds=rounds))
        record(f"{group}, s", "limit", floor)

    floor = seconds("-c", "import torch")
    return measure


def test_core(run, shared):
    frame, folder = shared("data/fullres/uodd_004755_3840x2160.jpg"), shared("data/uodd/images/val")
    run("import unitfast", "-c", "import unitfast")
    run("import and a first training step at 640x640", "-c", FIRST_STEP)
    run("check", "-m", "unitfast", "check")
    run("demo", "-m", "unitfast", "demo", rounds=1)
    run("enhance, one 4K JPEG", "-m", "unitfast", "enhance", frame, "-o", "frame")
    run("enhance, 367 small JPEGs", "-m", "unitfast", "enhance", folder, "-o", "folder", rounds=1)
    run("score, one 4K JPEG", "-m", "unitfast", "score", frame)
    run("score, 367 small JPEGs", "-m", "unitfast", "score", folder, rounds=1)
    run("export", "-m", "unitfast", "export", "-o", "module.onnx", rounds=1)


def test_detector(run, shared):
    offline_ultralytics()
    data, weights = ["--data", shared("data/uodd")], ["--weights", "run/weights/best.pt"]
    for group, arguments in {
        "train, YOLOv8n at 256, one epoch of 175 images": [
            "train",
            *data,
            "--epochs",
            "1",
            "--imgsz",
            "256",
            "fraction=0.1",
            "--downscale=1",
            "-o",
            "run",
        ],
        "val, 367 images at 256": ["val", *weights, *data, "-o", "val"],
        "predict, 367 images at 256": ["predict", *weights, shared("data/uodd/images/val"), "-o", "found"],
    }.items():
        run(group, "-m", "unitfast", *arguments, rounds=1)


def command(*words):
    assert main(list(map(str, words))) == 0


def transcode(source, target, instead=()):
    """PyAV alone, with our encoder's settings, all in YUV. `instead` replaces the decoded frames."""
    options = {"crf": "18", "preset": "veryfast", "tune": "zerolatency"}
    with av.open(str(source)) as given, av.open(str(target), "w") as result:
        track = given.streams.video[0]
        size = {"width": track.codec_context.width, "height": track.codec_context.height}
        stream = result.add_stream("libx264", track.guessed_rate, options, **size)
        track.codec_context.thread_type = stream.codec_context.thread_type = "FRAME"
        others = iter(instead)
        for decoded in given.decode(track):
            frame = next(others, decoded)
            frame.pts, frame.time_base = decoded.pts, decoded.time_base
            frame.pict_type = 0  # or the source's would be forced on the encoder
            result.mux(stream.encode(frame))
        result.mux(stream.encode(None))


@pytest.mark.parametrize("footage", ["still camera", "panning"])
@pytest.mark.parametrize("downscale", [None, 4])
def test_enhance_video(take_turns, shared, tmp_path, footage, downscale):
    """The plain run decodes the source and encodes enhanced frames made earlier, which take more bits."""
    source, target = tmp_path / "in.mp4", tmp_path / "out.mp4"
    if footage == "panning":
        panning_clip(shared, source, 1920, 1080, FRAMES)
    else:
        transcode(shared("data/fullres/brackish_1_1920x1080.avi"), source)
    module, flags = unitfast.UnitModule.pretrained(), []
    if downscale:
        module.downscale, flags = downscale, ["--downscale", str(downscale)]
    with video.Reader.open(source) as reader:
        pictures = (module.enhance(step.pixels) for step in reader.steps() if step.pixels is not None)
        enhanced = [av.VideoFrame.from_ndarray(rgb, "rgb24").reformat(format="yuv420p") for rgb in pictures]
    limit = partial(transcode, source, target)
    ours = partial(command, "enhance", source, "-o", target, "--overwrite", *flags)
    works = {"ours": ours, "plain": partial(limit, enhanced), "limit": limit}
    take_turns(f"{' '.join(['enhance', *flags])}, {FRAMES} frames of 1080p, {footage}", works, rounds=3)


def test_enhance_colour(take_turns, shared, tmp_path):
    source = panning_clip(shared, tmp_path / "in.mp4", 1920, 1080, FRAMES)
    plain = partial(command, "enhance", source, "-o", tmp_path / "out.mp4")
    works = {"ours": partial(plain, "--colour"), "plain": plain}
    take_turns(f"enhance --colour, {FRAMES} frames of 1080p, panning", works, rounds=3)


def test_enhance_memory(record, shared, tmp_path):
    photo = shared("data/fullres/uodd_004755_3840x2160.jpg")
    (tmp_path / "five").mkdir()
    for number in range(5):
        shutil.copyfile(photo, tmp_path / f"five/{number}.jpg")
    clip = panning_clip(shared, tmp_path / "in.mp4", 3840, 2160, 48)
    for name, words in {
        "one 4K JPEG": [photo],
        "one 4K JPEG with --compare": [photo, "--compare"],
        "five 4K JPEGs": [tmp_path / "five"],
        "4K H.264": [clip],
        "4K H.264 with --colour": [clip, "--colour"],
    }.items():
        words = [sys.executable, "-c", PEAK_MEMORY, "enhance", *words, "-o", tmp_path / "out"]
        record(f"enhance, {name}, peak MB", "ours", float(subprocess.check_output(words).split()[-1]))


def test_tracking(take_turns, shared, tmp_path):
    source = panning_clip(shared, tmp_path / "in.mp4", 1920, 1080, 60)
    words = ["--weights", untrained_detector(tmp_path), "imgsz=640", "conf=0.000001", "max_det=20"]
    plain = partial(command, "predict", source, "-o", tmp_path / "found", *words)
    works = {"ours": partial(plain, "--track"), "plain": plain}
    take_turns("predict --track, 60 frames of 1080p, YOLOv8n at 640, 20 boxes", works, rounds=2)
