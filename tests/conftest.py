import os
import sys

import hypothesis
import pytest
import torch
from support import DEVICE

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("device") and DEVICE.type == "cpu":
        pytest.skip("needs an accelerator")


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    """No user's settings, a fixed seed, and NaN in every fresh allocation, so that an unwritten output fails."""
    monkeypatch.setenv("FUSED_OPS_CONFIG_DIR", str(tmp_path / "configs"))
    monkeypatch.delenv("FUSED_OPS_BACKEND", raising=False)
    monkeypatch.delenv("FUSED_OPS_RECORD", raising=False)
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["default", "torch", *(["interpreter"] if DEVICE.type == "cpu" else [])])
def every_backend(request, monkeypatch):
    if request.param != "default":
        monkeypatch.setenv("FUSED_OPS_BACKEND", request.param)


@pytest.fixture(autouse=True)
def _forget_accelerate():
    """It keeps the first Accelerator's settings for the whole process, and the docs' examples make one too."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(True)
        state.GradientState._reset_state()
