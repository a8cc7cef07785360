"""YOLOv5s's training step under a UnitModule teacher, against the plain step."""

import statistics
import time
from copy import deepcopy

import pytest
from yolo_step import BATCH, SIZE, offline_ultralytics, training_step

ROUNDS, WARM_UP = 9, 2


@pytest.mark.parametrize("layers", ["conv1", "conv1+conv2+c3"])
def test_guided_step(layers, tmp_path, capsys):
    """The two steps take turns, since a machine drifts by more than they differ."""
    ultralytics = offline_ultralytics(tmp_path)
    from unitfast.bgyolo.guidance import Student, Teacher, checked_guidance
    from unitfast.integrations.ultralytics import UnitDetectionModel

    guidance = checked_guidance({"layers": layers.split("+")})
    teacher = Teacher(UnitDetectionModel("yolov5s.yaml", nc=4, verbose=False), guidance["layers"])
    plain = ultralytics.nn.tasks.DetectionModel("yolov5s.yaml", nc=4, verbose=False).train()
    plain.args = ultralytics.cfg.get_cfg()
    steps = {
        training_step(plain): [],
        training_step(Student.of(deepcopy(plain), guidance), teacher.annotate): [],
    }
    for _ in range(WARM_UP + ROUNDS):
        for step, times in steps.items():
            start = time.perf_counter()
            step()
            times.append(1e3 * (time.perf_counter() - start))
    plain_ms, guided_ms = (statistics.median(times[WARM_UP:]) for times in steps.values())
    with capsys.disabled():
        print(
            f"\nYOLOv5s training step {BATCH}x{SIZE}x{SIZE}, guided at {layers}: {guided_ms:.0f} ms, "
            f"{guided_ms / plain_ms:.3f}x the plain step ({plain_ms:.0f} ms)"
        )
