"""YOLOv8n's training step (forward, losses, backward, clipping, SGD): plain, and with each module."""

import os

import pytest
import torch

from unitfast import reference

BATCH, SIZE, BOXES = 4, 640, 8


@pytest.mark.parametrize("variant", ["limit", "ours", "reference"])  # the limit is the plain detector
def test_training_step(measure, variant, tmp_path):
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(tmp_path))
    threads = torch.get_num_threads()
    ultralytics = pytest.importorskip("ultralytics")
    from unitfast.integrations.ultralytics.model import MODULE_SETTINGS, UnitDetectionModel

    torch.set_num_threads(threads)  # importing ultralytics sets OMP_NUM_THREADS
    torch.manual_seed(0)
    kind = ultralytics.nn.tasks.DetectionModel if variant == "limit" else UnitDetectionModel
    model = kind("yolov8n.yaml", nc=4, verbose=False).train()
    model.args = ultralytics.cfg.get_cfg()
    if variant == "reference":
        model.unit_module = reference.UnitModule(**MODULE_SETTINGS)
    image = torch.rand(BATCH, 3, SIZE, SIZE)
    image[:, :, :80] = image[:, :, -80:] = MODULE_SETTINGS["pad_value"]  # a 4:3 frame's bars
    batch = {
        "img": image,
        "batch_idx": torch.arange(BATCH).repeat_interleave(BOXES).float(),
        "cls": torch.randint(4, (BATCH * BOXES, 1)).float(),
        "bboxes": torch.rand(BATCH * BOXES, 4) * torch.tensor([0.6, 0.6, 0.2, 0.2]) + 0.1,
    }
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    def step():
        optimiser.zero_grad()
        model(batch)[0].sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimiser.step()

    measure(f"YOLOv8n training step {BATCH}x{SIZE}x{SIZE}", step, 5 if variant == "reference" else 15)
