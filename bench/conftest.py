import json
from pathlib import Path

import pytest
import torch
from fused_ops_autotune import machine
from fused_ops_autotune.benchmarking import float32_products
from fused_ops_autotune.timing import Clock

_FIGURES = []


def pytest_addoption(parser):
    parser.addoption("--update-baseline", action="store_true", help="write the measured counts to baseline.json")
    parser.addoption("--figures", type=Path, metavar="FILE", help="save the reported figures as JSON")


@pytest.fixture(scope="session")
def clock():
    return Clock(machine.device())


@pytest.fixture(autouse=True)
def _untuned(monkeypatch, tmp_path):
    """Hides the user's tables, so that none left on the machine changes a count."""
    if machine.device().type == "cpu":
        monkeypatch.setenv("FUSED_OPS_CONFIG_DIR", str(tmp_path))


@pytest.fixture
def quick_products():
    """On some CPUs, torch's bfloat16 products are a hundred times slower than its float32 ones. No count changes."""
    with float32_products.where_needed(torch.device("cpu")):
        yield


@pytest.fixture
def report():
    """Prints figures that depend on the machine's speed beside their targets. They never fail."""
    return lambda name, value, target: _FIGURES.append({"name": name, "value": value, "target": target})


def pytest_terminal_summary(terminalreporter, config):
    if not _FIGURES:
        return
    device = machine.device_name(machine.device())
    terminalreporter.section(f"figures on {device}")
    for figure in _FIGURES:
        terminalreporter.write_line("{name}: {value:.3g} (target: {target})".format_map(figure))
    if path := config.getoption("--figures"):
        document = {"device": device, "versions": machine.versions(), "results": _FIGURES}
        path.write_text(json.dumps(document, indent=1) + "\n")
