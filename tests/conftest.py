import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """shared("data/uodd") is that path in the folder of real data and known answers, or a skip."""
    root = Path(os.environ.get("UNITFAST_SHARED", Path(__file__).resolve().parents[2] / "shared"))

    def find(name):
        if not (root / name).exists():
            pytest.skip(f"{name} is not under {root}; set UNITFAST_SHARED")
        return root / name

    return find
