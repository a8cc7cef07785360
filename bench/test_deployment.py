"""Video file to file against the reference module, and the exported graph against the reference's."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from runtimes import load

import unitfast

SHARED = Path(os.environ.get("UNITFAST_SHARED", Path(__file__).resolve().parents[2] / "shared"))
CLIP = SHARED / "data/fullres/brackish_1_1920x1080.avi"


@pytest.mark.parametrize("variant", ["ours", "channels-last"])
def test_video(benchmark, variant, tmp_path, capsys):
    """HWC frames reach the reference as channels-last tensors, its faster layout."""
    pytest.importorskip("av")
    from unitfast import video

    if not CLIP.exists():
        pytest.skip(f"{CLIP} is absent; set UNITFAST_SHARED")
    if variant == "ours":
        module = unitfast.UnitModule.pretrained()
    else:
        module = unitfast.reference.UnitModule.pretrained(check_range=False)
        module.to(memory_format=torch.channels_last)
    module.enhance(np.zeros((1080, 1920, 3), np.uint8))
    frames = []
    benchmark.group = "1080p clip, file to file"
    benchmark.pedantic(video.transform, (CLIP, tmp_path / CLIP.name, module.enhance, frames.append))
    with capsys.disabled():
        print(f"\n{variant}: {len(frames) / benchmark.stats.stats.median:.2f} frames a second")


@pytest.mark.parametrize("variant", ["ours", "the reference's graph"])
@pytest.mark.parametrize("runtime", ["ONNX Runtime", "OpenVINO"])
def test_export(measure, runtime, variant, tmp_path):
    kind = unitfast.UnitModule if variant == "ours" else unitfast.reference.UnitModule
    unitfast.export_onnx(kind.pretrained(), tmp_path / "module.onnx")
    work = load(runtime, tmp_path / "module.onnx", torch.rand(1, 3, 640, 640))
    measure(f"exported 1x3x640x640, {runtime}", work, rounds=20)
