"""YOLOv8n's training step (forward, losses, backward, clipping, SGD): plain, and with each module."""

import pytest
from yolo_step import BATCH, SIZE, offline_ultralytics, training_step

from unitfast import reference


@pytest.mark.parametrize("variant", ["limit", "ours", "reference"])  # the limit is the plain detector
def test_training_step(measure, variant, tmp_path):
    ultralytics = offline_ultralytics(tmp_path)
    from unitfast.integrations.ultralytics.model import MODULE_SETTINGS, UnitDetectionModel

    kind = ultralytics.nn.tasks.DetectionModel if variant == "limit" else UnitDetectionModel
    model = kind("yolov8n.yaml", nc=4, verbose=False).train()
    model.args = ultralytics.cfg.get_cfg()
    if variant == "reference":
        model.unit_module = reference.UnitModule(**MODULE_SETTINGS)
    step = training_step(model)
    measure(f"YOLOv8n training step {BATCH}x{SIZE}x{SIZE}", step, 5 if variant == "reference" else 15)
