import os
from pathlib import Path

import hypothesis
import pytest
import torch

from unitfast import kernels
from unitfast.kernels import cpu

pytest.register_assert_rewrite("support")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=30,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """shared("data/uodd") is that path in the folder of real data and known answers, or a skip."""
    root = Path(os.environ.get("UNITFAST_SHARED", Path(__file__).resolve().parents[2] / "shared"))

    def find(name):
        if not (root / name).exists():
            pytest.skip(f"{name} is not under {root}; set UNITFAST_SHARED")
        return root / name

    return find


def _poisoned(shape, dtype, device):
    return torch.full(shape, float("nan") if dtype.is_floating_point else -1, dtype=dtype, device=device)


def _use(monkeypatch, name):
    """Makes `name` the back end of every call, with NaN in each buffer so that an unwritten value shows."""
    backend = cpu.CpuBackend(name)
    backend.empty = _poisoned
    monkeypatch.setattr(kernels, "backend_for", lambda device: backend)
    return torch.device("cpu")


BACKENDS = os.environ.get("UNITFAST_TEST_BACKENDS", "").split() or cpu.instruction_sets()


@pytest.fixture(params=BACKENDS)
def device(request, monkeypatch):
    """Runs the test on each back end that this machine has."""
    return _use(monkeypatch, request.param)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
