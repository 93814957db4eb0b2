import gc
import os
import sys

import hypothesis
import pytest
import torch
from support import DEVICE, ROOT

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--ptx", action="store_true", help="run only tests/ptx and the tests marked ptx, all as PTX")


def pytest_configure(config):
    if config.getoption("--ptx") and DEVICE.type != "cpu":
        raise pytest.UsageError("--ptx runs on CPU tensors. Hide the accelerator, as `make test-ptx` does")


def _suits_ptx(item):
    if item.path.is_relative_to(ROOT / "tests/ptx"):
        return True
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return item.get_closest_marker("ptx") is not None and parameters.get("every_backend", "default") == "default"


def pytest_collection_modifyitems(config, items):
    if config.getoption("--ptx"):
        config.hook.pytest_deselected(items=[item for item in items if not _suits_ptx(item)])
        items[:] = filter(_suits_ptx, items)


def pytest_collection_finish():
    """The imports leave many objects, and each later `gc.collect()` would visit them all."""
    gc.collect()
    gc.freeze()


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


@pytest.fixture(autouse=True)
def _as_ptx_if_asked(request):
    if not (request.config.getoption("--ptx") and request.node.get_closest_marker("ptx")):
        yield
        return
    from ptx.h100 import on_h100

    with on_h100() as driver:
        yield
    assert driver.launches, "the test is marked ptx, but it ran none"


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
