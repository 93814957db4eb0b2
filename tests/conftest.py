import collections
import gc
import importlib.metadata
import os
import re
import sys
import zlib

import hypothesis
import pytest
import torch
from support import DEVICE, ROOT

import fused_ops

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")
torch.backends.cudnn.allow_tf32 = False  # or a model's convolution would round its gradients to ten bits
if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="fused_ops"):  # an uninstalled copy
    fused_ops.register_backends()


def pytest_addoption(parser):
    parser.addoption("--ptx", action="store_true", help="run only tests/ptx and the tests marked emulated, as PTX")
    parser.addoption("--hivm", action="store_true", help="run only tests/hivm and the tests marked emulated, as HIVM")
    parser.addoption("--part", default="1/1", help="K/N or K-L/N: run these of N parts of each test's cases")
    parser.addoption("--turn", type=int, default=0, help="deal the parts differently: N turns in a row run every case")
    parser.addoption("--update-baseline", action="store_true", help="write the measured counts to their file")


def _executor(config):
    return next((name for name in ("ptx", "hivm") if config.getoption(name)), None)


def _part(config):
    """Returns the numbers of the parts to run, and how many parts there are."""
    if found := re.fullmatch(r"(\d+)(?:-(\d+))?/(\d+)", part := config.getoption("part")):
        first, last, parts = int(found[1]), int(found[2] or found[1]), int(found[3])
        if 1 <= first <= last <= parts:
            return range(first, last + 1), parts
    raise pytest.UsageError(f"--part is {part!r}; expected K/N or K-L/N, with 1 <= K <= L <= N")


def pytest_configure(config):
    _part(config)
    # With `-n`, other tests have the other cores. That includes the `-n 0` of `make ci`, which runs two parts at once.
    if "PYTEST_XDIST_WORKER" in os.environ or config.getoption("numprocesses", None) is not None:
        torch.set_num_threads(1)
    if _executor(config) and DEVICE.type != "cpu":
        raise pytest.UsageError("an executor runs on CPU tensors. Hide the accelerator, as `make ci/ptx` does")


def _suits(item, executor):
    if executor is None or item.path.is_relative_to(ROOT / "tests" / executor):
        return True
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return item.get_closest_marker("emulated") is not None and parameters.get("every_backend", "default") == "default"


def _part_of(items, numbers, parts, turn):
    """Deals out each test's cases, and each file's tests that have only one.

    Two neighbours, such as a forward and its backward, share binaries and so stay together. Each deal starts at a
    part that depends on its name and the turn. Otherwise the later parts would never get a test with few cases.
    """
    seen = collections.Counter()
    for item in items:
        deck = item.nodeid.partition("[" if hasattr(item, "callspec") else "::")[0]
        start = zlib.crc32(deck.encode()) + turn
        if (start + seen[deck] // 2) % parts + 1 in numbers or item.get_closest_marker("every_part"):
            yield item
        seen[deck] += 1


def pytest_collection_modifyitems(config, items):
    suited = [item for item in items if _suits(item, _executor(config))]
    kept = dict.fromkeys(_part_of(suited, *_part(config), config.getoption("turn")))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = kept


def pytest_terminal_summary(terminalreporter, config):
    part, turn = config.getoption("part"), config.getoption("turn")
    if part != "1/1":
        terminalreporter.write_line(
            f"To repeat these cases, give pytest `--part {part} --turn {turn}`, or give make `TURN={turn}`."
        )


def _set_survivors_aside():
    """Imports and traced graphs leave millions of objects, and each later `gc.collect()` would visit them all."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # the imports make little garbage
    try:
        return (yield)
    finally:
        gc.enable()
        _set_survivors_aside()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    result = yield
    if _executor(item.config) is None:  # an executor asks the collector for every live tensor
        _set_survivors_aside()
    return result


def pytest_runtest_setup(item):
    if item.get_closest_marker("device") and DEVICE.type == "cpu":
        pytest.skip("needs an accelerator")


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    """Gives no user's settings, a fixed seed, and NaN in every fresh allocation, so that an unwritten output fails."""
    monkeypatch.setenv("FUSED_OPS_CONFIG_DIR", str(tmp_path / "configs"))
    monkeypatch.delenv("FUSED_OPS_BACKEND", raising=False)
    monkeypatch.delenv("FUSED_OPS_RECORD", raising=False)
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def _emulated_if_asked(request):
    executor = _executor(request.config)
    if not (executor and request.node.get_closest_marker("emulated")):
        yield
        return
    if executor == "ptx":
        from ptx.h100 import on_h100 as on_chip
    else:
        from hivm.atlas import on_atlas as on_chip

    with on_chip() as driver:
        yield
    assert driver.launches, "the test is marked emulated, but it ran no kernel"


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
