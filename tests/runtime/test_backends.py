import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DEVICE, python, randn

import fused_ops
from fused_ops import ArgumentError, backends, record_launches, use_backend, use_config
from fused_ops.backends import interpreter
from fused_ops.errors import warn_once
from fused_ops.runtime import scope

CPU = torch.device("cpu")


def only_launch(x=None):
    with record_launches(dry_run=True) as launches:
        fused_ops.modulate(torch.ones(4, 64) if x is None else x)
    (found,) = launches
    return found


def test_context_beats_environment_and_is_undone(monkeypatch):
    monkeypatch.setenv("FUSED_OPS_BACKEND", "torch")
    with use_backend("interpreter"):
        assert only_launch().backend == "interpreter"
    assert only_launch().backend == "torch"
    monkeypatch.setenv("FUSED_OPS_BACKEND", "cuda")
    with pytest.raises(ArgumentError, match="FUSED_OPS_BACKEND is 'cuda'"):
        only_launch()
    with pytest.raises(ArgumentError, match="cannot run tensors on cpu"), use_backend("gpu"):
        only_launch()


@pytest.mark.parametrize("has_accelerator", [False, True])
def test_cpu_tensors_get_compiled_kernels(monkeypatch, has_accelerator):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: has_accelerator)
    assert backends.choose(CPU, None).backend.name == "cpu"


def test_other_devices_warn_once():
    with pytest.warns(UserWarning, match="mps tensors get the slower torch backend") as caught:
        names = [scope.context_for(torch.device("mps", index)).backend.name for index in range(2)]
    assert (names, len(caught)) == (["torch"] * 2, 1)


def test_large_interpreted_work_warns_once(monkeypatch):
    monkeypatch.setattr(interpreter, "_LARGE_WORK", 10)
    warn_once.cache_clear()
    with pytest.warns(UserWarning, match="FUSED_OPS_BACKEND=torch") as caught, use_backend("interpreter"):
        [fused_ops.modulate(torch.ones(size, 8)) for size in (2, 3)]
    assert len(caught) == 1


@pytest.mark.integration
def test_import_is_light_and_triton_still_compiles_after_interpreting():
    program = """
import sys, torch, fused_ops
assert not {"triton", "typer", "rich", "matplotlib", "filelock", "diffusers", "torch_npu"} & set(sys.modules)
from fused_ops_autotune import chips
from fused_ops_autotune.cases.catalog import build
from fused_ops_autotune.cases.modulation import row_case
from fused_ops_autotune.compilers import gpu, jobs
case = row_case("ada_layer_norm", "", (1, 4, 1024), "bfloat16")
with fused_ops.use_backend("interpreter"):
    build(case, torch.device("cpu")).run()
assert gpu.compile_job(jobs.jobs_of(case, chips.chip("sm_90"))[0][1]).figures["vector_loads"]
"""
    python("-c", program, TRITON_ALWAYS_COMPILE="1")


def test_use_config():
    with use_backend("interpreter"):
        with (
            use_config("modulate_forward", block_h=16, block_rows=8),
            use_config("modulate_forward", block_rows=2, rows_per_program=2),
        ):
            found = only_launch()
        assert (found.config_source, found.config["block_h"], found.grid) == ("override", 16, (8,))
        assert only_launch().config_source != "override"
    for values, message in [
        ({"block_h": 24}, "power of two"),
        ({"block": 64}, "not a parameter"),
        ({"num_warps": "4"}, "num_warps"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            use_config("modulate_forward", **values).__enter__()


def test_an_impossible_config_stops_a_list_before_any_write():
    x = [torch.ones(4), torch.ones(4, dtype=torch.bfloat16)]
    target = fused_ops.backends.base.Target("ascend", "small", "Ascend910B2")
    with fused_ops.runtime.scope.planning_for(target), use_config("foreach_addcmul", block=8192):
        with pytest.raises(ArgumentError, match="impossible config"):
            fused_ops.foreach_addcmul_(x[::-1], x[::-1], x[::-1], [1, 1])
    assert x[1].eq(1).all()


def test_threads_get_right_results_and_keep_their_own_scope():
    barrier = threading.Barrier(4, timeout=60)

    def work(number):
        with record_launches(dry_run=number == 0) as launches:
            barrier.wait()
            x, one = [torch.zeros(9 + number, device=DEVICE)], [torch.ones(9 + number, device=DEVICE)]
            for _ in range(5):
                fused_ops.foreach_addcmul_(x, one, one, [number + 1])
                fused_ops.modulate(x[0][None])
            barrier.wait()
        return len(launches), x[0].unique().tolist()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [(10, [0]), (10, [10]), (10, [15]), (10, [20])]


def test_caches_keep_no_tensor_alive():
    x = randn(4, 8)
    with record_launches() as launches:
        fused_ops.modulate(x, x)
        fused_ops.foreach_addcmul([x], [x], [x], [1])
    references = [weakref.ref(x), weakref.ref(x.untyped_storage())]
    del x
    gc.collect()
    assert len(launches) == 2
    assert [reference() for reference in references] == [None, None]


@pytest.mark.integration
def test_memory_is_flat_over_ten_thousand_shapes():
    buffer = torch.ones(2**17)

    def churn(sizes):
        for size in sizes:
            with use_backend("interpreter"), record_launches(dry_run=True):
                fused_ops.modulate(buffer[: 8 * size].view(size, 8))
                x = [buffer[size : 2 * size]]
                fused_ops.foreach_addcmul_(x, x, x, [size])
        gc.collect()
        return sys.getallocatedblocks()

    full, later = churn(range(1, 3000)), churn(range(3000, 5001))
    assert later - full < 2000  # less than one object for every two calls
