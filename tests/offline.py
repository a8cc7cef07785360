"""Keeps ultralytics off the network and out of the user's settings. Call it before importing ultralytics."""

import atexit
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

import pytest
import torch
from PIL import Image


@cache
def isolate_ultralytics():
    matplotlib = pytest.importorskip("matplotlib")
    home = Path(tempfile.mkdtemp(prefix="unitfast-yolo-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(home))
    unpatched = Image.open
    ultralytics = pytest.importorskip("ultralytics")
    Image.open = unpatched  # for the other test files; `ultralytics_state` patches it again
    ultralytics.settings.update(sync=False, runs_dir=str(home / "runs"), datasets_dir=str(home / "datasets"))
    for name in ("Arial.ttf", "Arial.Unicode.ttf"):  # offline mode would still download these
        font = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
        shutil.copyfile(font, ultralytics.utils.USER_CONFIG_DIR / name)
    return ultralytics


@pytest.fixture(scope="module")
def ultralytics_state():
    """Keeps what ultralytics changes for the whole process to one test file."""
    utils, threads = isolate_ultralytics().utils, torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Image, "open", utils.patches.image_open)
        yield
    torch.set_num_threads(threads)
    utils.torch_utils.unset_deterministic()
