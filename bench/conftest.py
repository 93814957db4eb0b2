import pytest
from fused_ops_autotune import machine
from fused_ops_autotune.timing import Clock

_FIGURES = []


def pytest_addoption(parser):
    parser.addoption("--update-baseline", action="store_true", help="write the measured counts to baseline.json")


@pytest.fixture(scope="session")
def clock():
    return Clock(machine.device())


@pytest.fixture(autouse=True)
def _untuned(monkeypatch, tmp_path):
    """Hides the user's tables, so that none left on the machine changes a count."""
    if machine.device().type == "cpu":
        monkeypatch.setenv("FUSED_OPS_CONFIG_DIR", str(tmp_path))


@pytest.fixture
def report():
    """Prints figures that depend on the machine's speed beside their targets. They never fail."""
    return lambda name, value, target: _FIGURES.append(f"{name}: {value:.3g} (target: {target})")


def pytest_terminal_summary(terminalreporter):
    if _FIGURES:
        terminalreporter.section(f"figures on {machine.device_name(machine.device())}")
        terminalreporter.write_line("\n".join(_FIGURES))
