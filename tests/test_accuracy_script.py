"""bench/accuracy.py from end to end, at the smallest size."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "bench" / "accuracy.py"


@pytest.mark.slow
def test_runs_are_scored_once_and_tabled(shared, tmp_path):
    pytest.importorskip("ultralytics")
    results = tmp_path / "results.jsonl"

    def accuracy(*arguments):
        places = ["--data", shared("data/uodd"), "--runs", tmp_path, "--results", results]
        small = ["--seeds", "0", "--set", "epochs=1", "imgsz=64", "fraction=0.01"]
        return subprocess.check_output([sys.executable, SCRIPT, *arguments, *places, *small], text=True)

    for _ in range(2):
        accuracy("compare", "--arms", "BG-YOLO", "default")
    teacher, student = map(json.loads, results.read_text().splitlines())
    assert (teacher["arm"], student["arm"]) == ("default", "BG-YOLO")
    assert teacher["epochs"]["mean_t"] == [pytest.approx(0.9, abs=0.02)]
    assert student.keys() >= {"clear", "haze", "cast"}
    assert "| BG-YOLO | 1 |" in accuracy("table")
