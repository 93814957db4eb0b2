"""The host time of a warm launch on a GPU, against `kernel[grid](...)`.

Both use Triton's real launcher, over a libcuda that does nothing, and a stand-in for torch's current device and stream.
So neither includes a real driver's time. Loading that library takes over a process, so this file is also the script
that does the timing.
"""

import ctypes
import dataclasses
import functools
import json
import os
import statistics
import subprocess
import sys
import timeit
from pathlib import Path

import pytest
import torch
from fused_ops_autotune.cases.adam import adam_case
from fused_ops_autotune.cases.catalog import build
from fused_ops_autotune.cases.modulation import row_case
from fused_ops_autotune.chips import CHIPS

from fused_ops.backends import GPU
from fused_ops.runtime import scope
from fused_ops.runtime.launch import launch

ROWS = row_case("ada_layer_norm", "", (1, 8, 3072), "bfloat16")
CASES = {
    "ada_layer_norm_forward": ROWS,
    "ada_layer_norm_backward": ROWS.having("backward"),
    "adam_update": adam_case("", [(4096,)], "float32"),
}
ROUNDS, LAUNCHES_A_ROUND = 31, 200


def use_null_driver(library):
    """Returns its count of launches."""
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    libcuda = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: 0
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)
    return ctypes.c_long.in_dll(libcuda, "launches")


def planned_launch(kernel):
    """An H100's plan, as the gpu backend would get it, and its pointers."""
    seen = {}

    def observe(plan, pointers):
        seen[plan.kernel.name] = plan, pointers

    with scope.planning_for(CHIPS["sm_90"]), scope.changed(dry_run=True, observer=observe):
        build(CASES[kernel], torch.device("cpu")).run()
    plan, pointers = seen[kernel]
    context = dataclasses.replace(plan.context, executor=GPU)
    call = dataclasses.replace(plan.call, device=torch.device("cuda", 0))
    return dataclasses.replace(plan, context=context, call=call), pointers


def measure(kernel, launches):
    plan, pointers = planned_launch(kernel)
    ours = functools.partial(launch, plan, *pointers)
    keywords = {**plan.call.triton_arguments, **plan.call.compiler_options}
    tritons = functools.partial(plan.call.kernel[plan.call.grid], *pointers, **keywords)
    ours()
    tritons()
    launches.value = 0
    our_times, triton_times = [], []
    for _ in range(ROUNDS):
        our_times.append(timeit.timeit(ours, number=LAUNCHES_A_ROUND) / LAUNCHES_A_ROUND)
        triton_times.append(timeit.timeit(tritons, number=LAUNCHES_A_ROUND) / LAUNCHES_A_ROUND)
    return {
        "launches": launches.value,
        "ratio": statistics.median(mine / other for mine, other in zip(our_times, triton_times, strict=True)),
        "our_seconds": statistics.median(our_times),
        "triton_seconds": statistics.median(triton_times),
    }


@pytest.fixture(scope="module")
def figures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("null_libcuda")
    library, source = folder / "libcuda.so.1", Path(__file__).with_name("null_libcuda.c")
    compiler = os.environ.get("CC", "cc")
    subprocess.check_call([compiler, "-shared", "-fPIC", "-O2", "-Wl,-soname,libcuda.so.1", source, "-o", library])
    # With a cache of its own, so that no real run meets a launcher that was linked against this library.
    environment = os.environ | {
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_CACHE_DIR": str(folder / "cache"),
        "FUSED_OPS_CONFIG_DIR": str(folder / "configs"),
        "CUDA_VISIBLE_DEVICES": "",
    }
    return json.loads(subprocess.check_output([sys.executable, __file__, library], env=environment))


@pytest.mark.parametrize("kernel", CASES)
def test_warm_launch(report, figures, kernel):
    measured = figures[kernel]
    assert measured["launches"] == 2 * ROUNDS * LAUNCHES_A_ROUND
    times = f"{1e6 * measured['our_seconds']:.1f} and {1e6 * measured['triton_seconds']:.1f} microseconds"
    report(f"a warm launch of {kernel} / kernel[grid](...), at {times}", measured["ratio"], "at most 0.25")


if __name__ == "__main__":
    count = use_null_driver(sys.argv[1])
    print(json.dumps({kernel: measure(kernel, count) for kernel in CASES}))
