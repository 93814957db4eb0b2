"""The time that a model spends outside its matrix products and attention, which hide all else on a CPU."""

import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::convolution", "aten::_scaled_dot_product")


def _is_a_product(event: Any) -> bool:
    return event.name.startswith(_PRODUCTS)


def _is_inside_a_product(event: Any) -> bool:
    parent = event.cpu_parent
    return parent is not None and (_is_a_product(parent) or _is_inside_a_product(parent))


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


class Profile(NamedTuple):
    wall: float  # seconds of the whole step
    outside: float  # of its passes. It is wall time on a CPU, and the time of the other kernels on a GPU


def can_profile(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


def profiled(passes: Callable[[], object], update: Callable[[], object], device: torch.device) -> Profile:
    """Takes one step, which is those two calls."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints every start and stop
    on_a_gpu = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_a_gpu]) as profiler:
        of_passes = _seconds(passes)
        if on_a_gpu:
            torch.cuda.synchronize()
    wall, events = of_passes + _seconds(update), profiler.events()
    products = [event for event in events if _is_a_product(event) and not _is_inside_a_product(event)]
    if not on_a_gpu:
        return Profile(wall, of_passes - sum(event.cpu_time_total for event in products) / 1e6)
    kernels = [event for event in events if event.device_type == DeviceType.CUDA and not event.is_user_annotation]
    microseconds = sum(one.device_time_total for one in kernels) - sum(one.device_time_total for one in products)
    return Profile(wall, microseconds / 1e6)
