"""Device time, on a simulated device with a clock of its own and a finite launch queue."""

import types

import pytest
import torch
from fused_ops_autotune import timing
from fused_ops_autotune.benchmarking import report, results

QUEUE = 1024
COPY_SECONDS = 7e-4


class Device:
    def __init__(self):
        self.now, self.ends = 0.0, [0.0]  # the host's time; when each queued piece of work is done

    def launch(self, host_seconds, device_seconds):
        if len(self.ends) >= QUEUE:
            self.now = max(self.now, self.ends[-QUEUE])
        self.now += host_seconds
        self.ends.append(max(self.now, self.ends[-1]) + device_seconds)
        return self.ends[-1]

    def synchronize(self):
        self.now = max(self.now, self.ends[-1])

    def Event(self, enable_timing):
        return Event(self)


class Event:
    def __init__(self, device):
        self.device = device

    def record(self):
        self.time = self.device.launch(2e-6, 0)

    def query(self):
        return self.time <= self.device.now

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


@pytest.fixture
def device():
    return Device()


@pytest.fixture
def clock(device, monkeypatch):
    monkeypatch.setattr(torch, "get_device_module", lambda _: device)
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: device.now))
    monkeypatch.setattr(timing.Clock, "_copy", lambda _: device.launch(5e-6, COPY_SECONDS))
    return timing.Clock(torch.device("meta"))


def launching(device, launches, host_seconds, device_seconds):
    return lambda: [device.launch(host_seconds, device_seconds) for _ in range(launches)]


def test_the_copy_is_timed_on_the_device(clock):
    assert clock.copy_bandwidth == pytest.approx(2 * 2**30 / COPY_SECONDS)


@pytest.mark.parametrize("seconds", [0.001, 0.05])
@pytest.mark.parametrize(
    ("launches", "host_seconds", "device_seconds"),
    [(1, 3e-5, 4e-6), (1, 3e-5, 5e-3), (8, 1e-5, 2e-6), (538, 1e-5, 1e-6), (538, 1e-4, 1e-6)],
    ids=["short", "long", "eager row", "eager list", "slow eager list"],
)
def test_host_time_stays_out_of_device_time(clock, device, launches, host_seconds, device_seconds, seconds):
    timed = clock.time([launching(device, launches, host_seconds, device_seconds)], seconds)
    assert timed.device == pytest.approx(launches * device_seconds)
    assert timed.wall >= launches * host_seconds


def test_a_call_that_overfills_the_queue_has_no_device_time(clock, device):
    timed = clock.time([launching(device, 5000, 1e-5, 1e-6)], 0.05)
    assert (timed.device, timed.seconds) == (None, pytest.approx(0.05, rel=0.01))


def test_a_call_that_waits_for_the_device_has_no_device_time(clock, device):
    def call():
        device.launch(1e-5, 1e-6)
        device.synchronize()
        device.launch(1e-3, 1e-6)

    assert clock.time([call], 0.05).device is None


def test_a_peer_without_device_time_is_compared_by_the_wall_clock(capsys):
    peers = {
        "eager": {"wall_seconds": 8.0, "device_seconds": None},
        "native": {"wall_seconds": 6.0, "device_seconds": 5.0},
    }
    result = {"name": "adam", "workload": "", "dtype": "", "shape": [], "wall_seconds": 2.0, "device_seconds": 1.0}
    result |= {"bytes": 1, "share_of_copy": 1, "launches": 1, "accurate": True, "configs": [], "unavailable_peers": {}}
    result["peers"] = peers
    assert (results.speedup(result, "eager"), results.speedup(result, "native")) == (4, 5)
    report.print_results({"device": "", "backend": "gpu", "copy_bandwidth": 1, "results": [result]})
    output = capsys.readouterr().out
    assert all(words in output for words in ("- (4.00)", "5.00 (3.00)", "could not stay ahead"))
