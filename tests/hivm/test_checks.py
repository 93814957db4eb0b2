"""Each of the executor's checks can fail, and it shows what the compilers are known to get wrong in silence."""

import re
import types

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from emulation.errors import Fault, Unsupported

from hivm.atlas import MAIN_RELEASE, RELEASE
from hivm.executor.core import RULES, Core, Counts
from hivm.executor.memory import GlobalMemory, Memref
from hivm.executor.pipes import LOAD, SCALAR, VECTOR, Pipes
from hivm.executor.rules import affine, vectors

pytestmark = pytest.mark.every_part


@triton.jit(do_not_specialize=["rows", "skip"])
def centre(source, target, rows, skip, LISTED: tl.constexpr = False):
    if LISTED:
        source = tl.load(source).to(tl.pointer_type(tl.float32))
    for row in range(0, rows):
        lanes = row * 1024 + tl.arange(0, 1024)
        values = tl.load(source + skip + lanes)
        tl.store(target + lanes, (values + 1.0) * values - tl.sum(values, 0))


@triton.jit
def hazard(x, out, count, HOW: tl.constexpr):
    lanes = tl.arange(0, 256)
    if HOW == "round trip":
        values = tl.load(x + lanes)
        tl.store(out + lanes, values - values.to(tl.bfloat16).to(tl.float32))
    elif HOW == "unsigned shift":
        tl.store(out + lanes, (tl.load(x + lanes).to(tl.uint32, bitcast=True) >> 16).to(tl.int32, bitcast=True))
    elif HOW == "division":
        tl.store(out + lanes, tl.load(x + lanes) // count)
    elif HOW == "odd mask":
        tl.store(out + lanes, tl.load(x + lanes, lanes * 2 < count, other=0.0))
    else:
        tl.store(out, tl.load(x).to(tl.bfloat16))


def result_of(how, x, like, count=3):
    out = torch.empty_like(like)
    hazard[(1,)](x, out, count, how)
    return out


def test_the_oldest_compiler_deletes_a_pair_of_casts(driver):
    x = torch.randn(256)
    lost = x - x.bfloat16().float()
    assert torch.equal(result_of("round trip", x, x), torch.zeros(256) if RELEASE == "1.0.0" else lost)


def test_an_unsigned_shift_keeps_the_sign(driver):
    x = torch.full((256,), -(2**20), dtype=torch.int32)
    assert torch.equal(result_of("unsigned shift", x, x), x >> 16)


def test_the_older_compilers_divide_integers_through_float32(driver):
    x = torch.full((256,), 2**30 + 5, dtype=torch.int32)
    error = (result_of("division", x, x) - x // 3).abs()
    assert 0 < error.min() <= 32 if RELEASE != MAIN_RELEASE else error.max() == 0


def test_a_mask_that_is_no_range_guards_nothing(driver):
    with pytest.raises(Fault, match="not inside a tensor"):
        result_of("odd mask", torch.ones(100), torch.ones(256), count=200)


def test_the_oldest_compiler_rounds_a_scalar_tie_away_from_zero(driver):
    tie = torch.tensor([257.0])
    assert result_of("scalar", tie, tie.bfloat16()).item() == (258 if RELEASE == "1.0.0" else 256)


def test_an_access_outside_the_arguments(driver):
    x, y = torch.zeros(2048), torch.zeros(1024)
    centre[(1,)](x, y, 1, 1024)
    for arguments in [(x, y, 1, 1025), (x[4:], y, 1, -1), (x, y[:1023], 1, 0)]:
        with pytest.raises(Fault, match=r"not inside a tensor, in hivm\.hir\.(load|store) at line \d+"):
            centre[(1,)](*arguments)


def test_an_access_through_a_table_of_addresses(driver):
    x, y = torch.ones(2048), torch.zeros(1024)
    table = torch.tensor([x.data_ptr()])
    centre[(1,)](table, y, 1, 1024, LISTED=True)
    assert y.eq(-1022).all()
    with pytest.raises(Fault, match="not inside a tensor"):
        centre[(1,)](table, y, 1, 1032, LISTED=True)


@pytest.fixture
def rerun(driver):
    """Returns a function that runs an edit of real HIVM, and says whether the result is right."""
    x, y = torch.randint(9, (5, 1024)).float(), torch.empty(5, 1024)
    centre[(1,)](x, y, 5, 0)

    def run(edit):
        y.fill_(float("nan"))
        driver.execute(edit(driver.launches[0].hivm), (1, 1, 1), [x, y, 5, 0])
        return torch.equal(y, (x + 1) * x - x.sum(1, keepdim=True))

    assert run(lambda text: text)
    return run


def without(*names):
    return lambda text: re.sub(rf'(?m)^ *"hivm\.hir\.({"|".join(names)})".*\n', "", text)


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (without("set_flag"), "hang"),
        (without("wait_flag"), "race|set twice"),
        (without("set_flag", "wait_flag"), "race: PIPE_V reads .* PIPE_MTE2 may still write"),
        (without("pipe_barrier"), "race: PIPE_V .* PIPE_V"),
        (lambda text: re.sub(r"value = (\d{4,}) : i64", r"value = 4 : i64", text), "not aligned"),
        (lambda text: re.sub(r"value = (\d{4,}) : i64", r"value = 196576 : i64", text), "outside their allocation"),
        (lambda text: text.replace("strided<[1], offset: ?>", "strided<[2], offset: ?>"), "is not a memref"),
    ],
)
def test_damaged_code_faults(rerun, edit, fault):
    with pytest.raises(Fault, match=fault):
        rerun(edit)


def test_what_was_never_loaded_spoils_the_result(rerun):
    assert not rerun(without("load"))


def test_an_unknown_operation_is_refused(rerun):
    with pytest.raises(Unsupported, match="vnew"):
        rerun(lambda text: text.replace("hivm.hir.vmul", "hivm.hir.vnew"))


def test_another_number_of_arguments_faults(rerun, driver):
    with pytest.raises(Fault, match="the launcher passes"):
        driver.execute(driver.launches[0].hivm, (1, 1, 1), [])


def floats(base, count, space="ub"):
    return Memref(space, "f32", base, 0, (count,), (1,), limit=base + 4 * count)


def test_flags():
    pipes = Pipes(4096)
    pipes.issue(VECTOR, [floats(0, 8)], [])
    with pytest.raises(Fault, match=r"PIPE_MTE2 writes .* PIPE_V may still read"):
        pipes.issue(LOAD, [], [floats(0, 8)])
    pipes.issue(LOAD, [], [floats(32, 8)])
    pipes.set_flag(VECTOR, LOAD, 0)
    with pytest.raises(Fault, match="set twice"):
        pipes.set_flag(VECTOR, LOAD, 0)
    with pytest.raises(Fault, match="does not exist"):
        pipes.set_flag(VECTOR, SCALAR, 8)
    with pytest.raises(Fault, match="left set"):
        pipes.finish()
    pipes.wait_flag(VECTOR, LOAD, 0)
    pipes.issue(LOAD, [], [floats(0, 8)])
    pipes.finish()


def test_a_result_that_overtakes_its_input_faults():
    vectors._refuse_overtaking(floats(32, 256), floats(0, 256))
    with pytest.raises(Fault, match="before that is read"):
        vectors._refuse_overtaking(floats(0, 256), floats(32, 256))


def test_scalar_faults():
    core = Core(0, GlobalMemory([]), Counts())
    with pytest.raises(Fault, match="scalar store to global memory"):
        RULES["memref.store"](core, None, np.float32(1), floats(0, 1, "gm"), 0)
    with pytest.raises(Fault, match="divided by zero"):
        RULES["arith.divsi"](core, types.SimpleNamespace(name="arith.divsi"), 1, 0)


def test_a_variable_on_the_stack():
    core = Core(0, GlobalMemory([]), Counts())
    first, second = (RULES["memref.alloca"](core, types.SimpleNamespace(result_types=["memref<1xi64>"])) for _ in "ab")
    RULES["memref.store"](core, None, 7, first, 0)
    assert [RULES["memref.load"](core, None, variable, 0) for variable in (first, second)] == [7, -1]
    with pytest.raises(Fault, match="outside their allocation"):
        RULES["memref.load"](core, None, first, 1)


def test_affine_maps():
    text = "affine_map<(d0)[s0] -> (-d0 + s0 ceildiv 4 * 8, d0 floordiv 2 - 1, (s0 + 1) mod 4)>"
    names, results = affine._parsed(text)
    assert [affine._value(result, dict(zip(names, (7, 9), strict=True))) for result in results] == [17, 2, 2]
