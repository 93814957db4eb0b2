"""The time that a model spends outside its matrix products and attention, which hide all else on a CPU."""

import os
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::convolution", "aten::_scaled_dot_product")


def _is_a_product(event: Any) -> bool:
    return event.name.startswith(_PRODUCTS)


def _is_inside_a_product(event: Any) -> bool:
    parent = event.cpu_parent
    return parent is not None and (_is_a_product(parent) or _is_inside_a_product(parent))


def seconds_outside(call: Callable[[], object], device: torch.device) -> float | None:
    """Returns wall time on a CPU, and the time of the other kernels on a GPU. torch's profiler sees no other device."""
    if device.type not in ("cpu", "cuda"):
        return None
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints every start and stop
    on_a_gpu = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_a_gpu]) as profiler:
        start = time.perf_counter()
        call()
        wall = time.perf_counter() - start
        if on_a_gpu:
            torch.cuda.synchronize()
    events = profiler.events()
    products = [event for event in events if _is_a_product(event) and not _is_inside_a_product(event)]
    if not on_a_gpu:
        return wall - sum(event.cpu_time_total for event in products) / 1e6
    kernels = [event for event in events if event.device_type == DeviceType.CUDA and not event.is_user_annotation]
    return (sum(one.device_time_total for one in kernels) - sum(one.device_time_total for one in products)) / 1e6
