"""Threads, forks and stacks."""

import ctypes
import mmap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fused_ops_autotune.cases.adam import adam_case
from fused_ops_autotune.cases.catalog import build
from fused_ops_autotune.cases.modulation import row_case
from support import assert_accurate, python

import fused_ops
from fused_ops.backends.cpu import launcher, working_launcher
from fused_ops.backends.cpu.toolchain import Options

CPU = torch.device("cpu")
NORM = row_case("gated_residual_ada_layer_norm", "", (2, 150, 1152), "float32", weight="float32", bias="float32")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def threads_used(monkeypatch):
    counts, launch = [], launcher.Launcher.launch

    def counting(self, binary, arguments, programs, threads):
        counts.append(threads)
        launch(self, binary, arguments, programs, threads)

    monkeypatch.setattr(launcher.Launcher, "launch", counting)
    return counts


def results():
    step = build(adam_case("", [(200_000,), (7,), (130_001,)], "float32", "clip", "ema"), CPU)
    step.run()
    return build(NORM, CPU).run(), build(NORM.having("backward"), CPU).run(), step.lists, step.optimizer.grad_norm


def test_results_do_not_depend_on_the_number_of_threads(set_threads, threads_used):
    set_threads(1)
    alone = results()
    for threads in (2, 5):
        set_threads(threads)
        torch.testing.assert_close(results(), alone, rtol=0, atol=0)
        assert max(threads_used) == threads


def test_small_calls_stay_on_one_thread(set_threads, threads_used):
    set_threads(4)
    fused_ops.modulate(torch.ones(16, 16, 64))
    assert threads_used == [1]


def test_several_threads_at_once(set_threads):
    expected, barrier = results(), threading.Barrier(4, timeout=60)

    def work(number):
        barrier.wait()
        if number == 0:  # which patches triton.language, while the others may be tracing
            with fused_ops.use_backend("interpreter"):
                assert fused_ops.modulate(torch.ones(64, 8), torch.ones(8)).eq(2).all()
        assert fused_ops.modulate(torch.ones(3, 40 + number), torch.ones(40 + number)).eq(2).all()
        return results()

    set_threads(2)
    with ThreadPoolExecutor(4) as threads:
        for got in threads.map(work, range(4)):
            torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_the_gil_is_released():
    """The launcher calls this stand-in for a kernel, which asks Python whether its thread holds the GIL."""
    holds_gil = ctypes.cast(ctypes.pythonapi.PyGILState_Check, ctypes.c_void_p).value
    source = f"""const long long scratch_bytes = 0;
    void run_program(int **arguments) {{ **arguments = ((int (*)(void)){holds_gil})(); }}"""
    found = working_launcher()
    library = launcher.binaries.load(found.toolchain, "gil", source, lambda: source, Options())
    answer = ctypes.c_int(-1)
    found.launch(launcher.Binary.of(library), bytes(ctypes.pointer(answer)), programs=1, threads=1)
    assert (answer.value, ctypes.pythonapi.PyGILState_Check()) == (0, 1)


FORKING = """
import os, signal, torch, fused_ops
signal.alarm(100)
torch.set_num_threads(2)
x = torch.ones(512, 1024)

def doubled(width):
    # No threaded operator of torch's, which would itself hang after a plain fork.
    with fused_ops.record_launches() as launches:
        out = fused_ops.modulate(x[:, :width], x[0, :width]).numpy()
    return launches[0].backend == "cpu" and bool((out == 2).all())

assert doubled(1024)
if (child := os.fork()) == 0:
    signal.alarm(100)
    os._exit(0 if doubled(1024) and doubled(1000) else 1)
assert os.waitpid(child, 0)[1] == 0
workers = {"num_workers": 2, "multiprocessing_context": "fork"}
loader = torch.utils.data.DataLoader([1024, 999], None, collate_fn=doubled, **workers)
assert list(loader) == [True, True] and doubled(1024)
"""


@pytest.mark.integration
def test_forked_children_run_and_compile_after_the_parent_has_used_threads():
    python("-c", FORKING)


def test_the_largest_tile_needs_no_stack():
    x, scale = torch.randn(2, 3, 3000, requires_grad=True), torch.randn(3000, requires_grad=True)

    def gradient():
        with fused_ops.use_config("ada_layer_norm_backward", block_h=4096, block_rows=256):
            return torch.autograd.grad(fused_ops.ada_layer_norm(x, scale, scale), scale, x)[0]

    before = threading.stack_size(2**20)  # a quarter of one of its tiles
    try:
        with ThreadPoolExecutor(1) as thread:
            got = thread.submit(gradient).result()
    finally:
        threading.stack_size(before)
    wide = x.detach().double()
    assert_accurate(got, (wide * (torch.nn.functional.layer_norm(wide, (3000,)) + 1)).sum((0, 1)), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nothing_is_touched_past_a_tensors_end(dtype):
    """The tensor ends where a page that faults begins."""
    memory = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    pages = torch.frombuffer(memory, dtype=dtype).view(2, -1)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages[1].data_ptr()), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    x = pages[0, -15 * 37 :].fill_(1)
    fused_ops.foreach_addcmul_([x], [x], [x], [1])
    for view in (x.view(15, 37), x.view(37, 15).t()):
        assert fused_ops.ada_layer_norm(view, x[-37:], x[-37:]).eq(2).all()
