"""The gpu backend's launch. It relies on Triton's internals, so CI runs this on every release that it names."""

import contextlib
import dataclasses
import gc
import weakref

import pytest
import torch
import triton
import triton.language as tl
from support import assert_accurate, compare, exact, row_operands
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import fused_ops
from fused_ops.backends import GPU, gpu_launcher
from fused_ops.backends.calls import JitFunction, KernelCall
from fused_ops.backends.config import Config
from ptx.executor import Driver, Fault, emulating

SIZE = 1024


@triton.jit
def add(x, y, out, addend, N: tl.constexpr, FACTOR: tl.constexpr = 2):
    lanes = tl.arange(0, N)
    total = tl.load(x + lanes).to(tl.float32) * FACTOR + addend
    if y is not None:
        total += tl.load(y + lanes)
    tl.store(out + lanes, total)


def call_of_add(device="cpu"):
    return KernelCall(
        function=JitFunction(__name__, "add"),
        arguments={"N": SIZE, "addend": 0.5},  # not in the parameters' order
        config=Config(),
        compiler_options={"num_warps": 2, "enable_fp_fusion": False},
        grid=(1,),
        device=torch.device(device),
        elements=SIZE,
    )


def vector(dtype=torch.float32, offset=0):
    return torch.randn(SIZE + offset).to(dtype)[offset:]


def check_add(call, x, y=None):
    out = torch.empty(SIZE)
    GPU.run(call, (x, y, out))
    assert torch.equal(out, x.float() * 2 + 0.5 + (0 if y is None else y))


@pytest.fixture
def triton_runs(monkeypatch):
    """Lists what `JITFunction.run`, the slow part of a launch, was called for."""
    purposes, run = [], JITFunction.run

    def noting(kernel, *args, warmup, **kwargs):
        purposes.append("compile" if warmup else "launch")
        return run(kernel, *args, warmup=warmup, **kwargs)

    monkeypatch.setattr(JITFunction, "run", noting)
    return purposes


def test_warm_launches_are_direct(driver, triton_runs):
    given = row_operands("ada_layer_norm", (2, 5, 64), torch.float32)
    for _ in range(3):
        compare("ada_layer_norm", **given)
    assert [launch.name for launch in driver.launches] == ["on_chip_forward", "on_chip_backward", "column_sums"] * 3
    assert triton_runs == ["compile"] * 3


def test_a_list_kernel_takes_its_dtypes_and_constants(driver, triton_runs):
    for scalar in (0.5, -3):
        x = vector(torch.bfloat16)
        assert_accurate(fused_ops.foreach_mul([x], scalar)[0], exact(x) * scalar)
    assert (triton_runs, len(driver.launches)) == (["compile"], 2)


@pytest.mark.parametrize("version", ["3.5.1", "3.10.0", "3.60.0", "4.7.0"])
def test_other_releases_get_the_ordinary_call(driver, triton_runs, monkeypatch, version):
    call = call_of_add()
    check_add(call_of_add(), vector())  # Triton reads its own version when it first compiles
    triton_runs.clear()
    monkeypatch.setattr(triton, "__version__", version)
    for _ in range(2):
        check_add(call, vector())
    assert triton_runs == ["launch"] * 2


def aligned_then_misaligned():
    scale = vector()
    for offset in (0, 1, 0):
        x = vector(offset=offset).view(1, SIZE)
        assert_accurate(fused_ops.modulate(x, scale), exact(x) * (1 + exact(scale)))


def test_an_aligned_call_and_then_a_misaligned_one(driver, triton_runs):
    aligned_then_misaligned()
    first, misaligned, again = (launch.binary for launch in driver.launches)
    assert first == again != misaligned
    assert triton_runs == ["compile"] * 2


def test_which_faults_without_the_key(driver, monkeypatch):
    monkeypatch.setattr(gpu_launcher, "_nvidia_key", lambda pointers: ())
    with pytest.raises(Fault, match="misaligned global read of 16 bytes"):
        aligned_then_misaligned()


def test_one_call_with_other_dtypes_and_absent_pointers(driver):
    call = call_of_add()
    for _ in range(2):
        check_add(call, vector())
        check_add(call, vector(), vector())
        check_add(call, vector(torch.bfloat16))
        check_add(call, vector(torch.float16))
        check_add(call, vector(), vector(offset=2))  # aligned to 8 bytes
    assert len({launch.binary for launch in driver.launches}) == 5


class AmdDriver(Driver):
    """Compiles for an MI300X, and executes nothing."""

    def get_current_target(self):
        return GPUTarget("hip", "gfx942", 64)

    def execute(self, metadata, grid, passed):
        return None


def test_on_amd_each_side_of_2_gb_has_its_binary():
    """The storages are mapped lazily, so they take no memory."""
    torch.use_deterministic_algorithms(False)
    out, call = torch.empty(SIZE), call_of_add("cuda:7")  # Triton keeps a target for each device
    sides = [torch.empty(size, dtype=torch.int8)[:SIZE] for size in (2**31 - 1, 2**31)]
    with emulating(AmdDriver()) as driver:
        driver.device = 7
        for x in sides * 2:
            GPU.run(call, (x, None, out))
        ours = [launch.binary for launch in driver.launches]
        driver.launches.clear()
        for x in sides * 2:
            call.launch_through_triton((x, None, out))
    assert ours == [launch.binary for launch in driver.launches]
    assert len(set(ours)) == 2


def test_the_current_stream_is_read_at_every_launch(driver):
    call = call_of_add()
    for stream in (5, 9, 0):
        driver.streams[driver.device] = stream
        check_add(call, vector())
    assert [launch.stream for launch in driver.launches] == [5, 9, 0]


@pytest.mark.parametrize("releases", [gpu_launcher.DIRECT_RELEASES, ()], ids=["direct", "ordinary"])
def test_a_launch_goes_to_its_own_device_and_switches_only_if_it_must(driver, monkeypatch, releases):
    switches = []

    @contextlib.contextmanager
    def device(index):
        switches.append(index)
        previous, driver.device = driver.device, index
        yield
        driver.device = previous

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(gpu_launcher, "DIRECT_RELEASES", releases)
    driver.device, driver.streams = 0, {0: 10, 1: 11}
    calls = [call_of_add("cuda:0"), call_of_add("cuda:1")]
    for call in calls * 2:
        check_add(call, vector())
    assert [(launch.device, launch.stream) for launch in driver.launches] == [(0, 10), (1, 11)] * 2
    assert (switches, driver.device) == ([1, 1], 0)


@pytest.mark.parametrize("name", ["launch_enter_hook", "launch_exit_hook"])
@pytest.mark.parametrize("is_chained", [True, False])
def test_a_profiler_that_starts_late_sees_every_launch(driver, triton_runs, monkeypatch, name, is_chained):
    call, names = call_of_add(), []

    def hook(metadata):
        names.append(metadata.get()["name"])

    check_add(call, vector())
    with monkeypatch.context() as patch:
        if is_chained:
            chain = triton.knobs.HookChain()
            chain.add(hook)
        patch.setattr(triton.knobs.runtime, name, chain if is_chained else hook)
        check_add(call, vector())
        check_add(call, vector())
    check_add(call, vector())
    assert names == ["add"] * 2
    assert triton_runs == ["compile", "launch", "launch"]


def test_tritons_debug_switch_gets_its_own_binary_while_it_is_on(driver, monkeypatch):
    call = call_of_add()
    for debug in (False, True, False):
        monkeypatch.setattr(triton.knobs.runtime, "debug", debug)
        check_add(call, vector())
    plain, debugging, again = (launch.binary for launch in driver.launches)
    assert plain == again != debugging


def test_a_binary_that_does_not_fit_is_a_compile_error_every_time(driver, monkeypatch):
    monkeypatch.setattr(driver, "load_binary", lambda *arguments: (None, None, 0, 0, 32))  # one warp at most
    driver.device = 6  # of its own, since Triton remembers the failure
    call = call_of_add("cuda:6")
    for _ in range(2):
        with pytest.raises(triton.OutOfResources) as caught:
            check_add(call, vector())
        assert GPU.is_compile_error(caught.value)
    assert not driver.launches


def test_no_tensor_is_kept_alive(driver):
    call, references = call_of_add(), []
    for _ in range(2):
        x = vector()
        check_add(call, x)
        references.append(weakref.ref(x.untyped_storage()))
        del x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_call_keeps_only_so_many_binaries(driver, triton_runs, monkeypatch):
    monkeypatch.setattr(gpu_launcher, "MAX_BINARIES", 2)
    call = call_of_add()
    for dtype in (torch.float32, torch.bfloat16, torch.float32, torch.float16, torch.float32):
        check_add(call, vector(dtype))
    assert triton_runs == ["compile"] * 4


def test_old_calls_are_let_go(driver, monkeypatch):
    monkeypatch.setattr(gpu_launcher.GpuLauncher, "run", lambda launcher, pointers: None)
    call = call_of_add()
    reference = weakref.ref(call)
    for _ in range(5000):
        GPU.run(call, ())
        call = dataclasses.replace(call)
    assert reference() is None
