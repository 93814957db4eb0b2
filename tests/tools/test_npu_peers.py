"""The peers on an NPU call the operators that Huawei's wheels really have, and compute what we do.

No NPU is needed. Each schema is read from torch_npu's binary, since the YAML beside it has other names and arguments.
A stand-in is registered under that schema, with the formula that the wheel's documentation gives. MindIE-SD's own
Python runs, over a stand-in for its kernel. `NPU_WHEELS` names the folder that the wheels were unpacked into.
"""

import enum
import importlib.machinery
import importlib.util
import logging
import mmap
import os
import re
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from fused_ops_autotune.cases import accuracy, npu_operators, sizing, workloads
from fused_ops_autotune.cases.activations import gated_case
from fused_ops_autotune.cases.adam import adam_variants
from fused_ops_autotune.cases.base import with_backward
from fused_ops_autotune.cases.catalog import ROW_FAMILIES, build
from fused_ops_autotune.cases.dequantize import dequantize_case
from fused_ops_autotune.cases.modulation import ROW_NORMS, row_case

import fused_ops

WHEELS = Path(os.environ.get("NPU_WHEELS", ""))
pytestmark = pytest.mark.npu_wheels
CPU = torch.device("cpu")


def one_dtype(*tensors):
    assert len({tensor.dtype for tensor in tensors}) == 1, [tensor.dtype for tensor in tensors]


def npu_rms_norm(input, gamma, epsilon):
    one_dtype(input, gamma)
    rstd = (input.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (input * rstd * gamma).to(input.dtype), rstd


def npu_add_rms_norm(x1, x2, gamma, epsilon):
    one_dtype(x1, x2)
    return *npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def npu_add_layer_norm(x1, x2, gamma, beta, epsilon, additional_output):
    one_dtype(x1, x2, gamma, beta)
    total = x1 + x2
    variance, mean = torch.var_mean(total.float(), -1, correction=0, keepdim=True)
    rstd = (variance + epsilon).rsqrt()
    out = ((total - mean) * rstd * gamma + beta).to(x1.dtype)
    return out, mean, rstd, total if additional_output else torch.zeros_like(total)


def npu_rotary_mul(input, r1, r2, rotary_mode, rotate):
    one_dtype(input, r1, r2)
    assert [(table.dim(), table.shape[-1]) for table in (r1, r2)] == [(4, input.shape[3])] * 2
    lanes, half = torch.arange(input.shape[3]), input.shape[3] // 2
    partners = {"half": (lanes + half) % (2 * half), "interleave": lanes ^ 1}[rotary_mode]
    return r1 * input + r2 * input[..., partners] * (lanes - partners).sign()


def npu_swiglu(input, dim):
    first, second = input.chunk(2, dim)
    return F.silu(first) * second


def npu_geglu(input, dim, approximate, activate_left):
    left, right = input.chunk(2, dim)
    activated = F.gelu(left if activate_left else right, approximate=("none", "tanh")[approximate])
    return activated * (right if activate_left else left), activated


def npu_gelu(input, approximate):
    return F.gelu(input, approximate=approximate)


def npu_anti_quant(x, scale, offset, dst_dtype, src_dtype):
    assert (x.dtype, scale.dtype, scale.dim()) == (torch.int8, torch.float32, 1)
    return (x * scale).to({5: torch.float16, 15: torch.bfloat16}[dst_dtype])  # by torch's number for the dtype


def npu_apply_adam_w(
    beta1_power, beta2_power, lr, weight_decay, beta1, beta2, epsilon, grad, max_grad_norm, amsgrad, maximize, out
):
    one_dtype(grad, *out)
    assert not amsgrad
    var, m, v = out
    m.lerp_(-grad if maximize else grad, 1 - beta1)
    v.lerp_(grad.square(), 1 - beta2)
    update = m / (1 - beta1_power * beta1) / ((v / (1 - beta2_power * beta2)).sqrt() + epsilon)
    var.sub_(lr * (update + weight_decay * var))
    return var, m, v


ROW_STAND_INS = npu_rms_norm, npu_add_rms_norm, npu_add_layer_norm, npu_rotary_mul, npu_swiglu, npu_geglu, npu_gelu
STAND_INS = {one.__name__: one for one in (*ROW_STAND_INS, npu_anti_quant)} | {"npu_apply_adam_w.out": npu_apply_adam_w}


def real_schemas():
    names = "|".join(re.escape(name.removeprefix("npu_")) for name in STAND_INS)
    with (WHEELS / "torch_npu/lib/libtorch_npu.so").open("rb") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as binary:
            found = re.findall(rf"\0npu_(({names})\([^\0]* -> [^\0]*)".encode(), binary)
    return {f"npu_{name.decode()}": f"npu_{schema.decode()}" for schema, name in found}


def has_a_derivative(name):
    """The wheel has a header with a class for each derivative."""
    header = (WHEELS / "torch_npu/include/torch_npu/csrc/aten/Functions.h").read_text()
    return f" {name.title().replace('_', '')}Backward0 " in header


def by_name(name, schema, called):
    """Passes every argument under its name in the schema, so that the stand-in's own order counts for nothing."""
    arguments = torch._C.parse_schema(schema).arguments
    defaults = {one.name: one.default_value for one in arguments if one.has_default_value()}

    def kernel(*positional, **keywords):
        called.add(name)
        given = dict(zip((one.name for one in arguments), positional, strict=False))
        return STAND_INS[name](**defaults | given | keywords)

    return kernel


@pytest.fixture(scope="module")
def called():
    """Registers the stand-ins, and gives the set to which each adds its name when it runs."""
    names, schemas = set(), real_schemas()
    library = torch.library.Library("npu", "FRAGMENT")
    for name in STAND_INS:
        library.define(schemas[name])
        library.impl(name, by_name(name, schemas[name], names), "CompositeImplicitAutograd")
    yield names
    library._destroy()


def adaln(x, scale, shift, weight, bias, epsilon):
    one_dtype(*(tensor for tensor in (x, scale, shift, weight, bias) if tensor is not None))
    scale, shift = (tensor.reshape(len(x), 1, x.shape[2]) for tensor in (scale, shift))
    return F.layer_norm(x, x.shape[2:], weight, bias, epsilon) * (1 + scale) + shift


@pytest.fixture(autouse=True)
def _as_on_an_npu(monkeypatch):
    """Importing the whole of MindIE-SD needs CANN, so only the file of its public function is loaded."""
    chips = enum.Enum("NPUDevice", ["A2", "A5"])
    modules = {
        "mindiesd": {},
        "mindiesd.layers": {},
        "mindiesd.layers._custom_ops": {"adaln": adaln},
        "mindiesd.utils": {"ParametersInvalid": ValueError},
        "mindiesd.utils.get_platform": {"NPUDevice": chips, "get_npu_device": lambda: chips.A2},
        "mindiesd.utils.logs.logging": {"logger": logging.getLogger("mindiesd")},
    }
    for name, members in modules.items():
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        monkeypatch.setitem(
            sys.modules, name, types.SimpleNamespace(__spec__=spec, __path__=[], __name__=name, **members)
        )
    path = WHEELS / "mindiesd/layers/adalayernorm.py"
    spec = importlib.util.spec_from_file_location("mindiesd.layers.adalayernorm", path)
    spec.loader.exec_module(layer := importlib.util.module_from_spec(spec))
    sys.modules["mindiesd"].layernorm_scale_shift = layer.layernorm_scale_shift
    monkeypatch.setattr(npu_operators, "can_run", lambda device: True)
    with fused_ops.use_backend("torch"):  # other tests hold the kernels to these formulas
        yield


def row_cases():
    """Returns the workloads, every option, and the operands that a peer must make up or cast."""
    shape = 2, 5, 24
    forms = [{}, {"weight": "bfloat16"}, {"bias": "float32"}, {"gate": "", "shift": ""}, {"scale": "float32 shared"}]
    forms += [{"scale": "float32 per-token"}, {"x": "bfloat16 transposed"}, {"residual": "bfloat16"}]
    others = [row_case(op, "forms", shape, "float32", **form) for op in ROW_NORMS for form in forms]
    others += [row_case(op, "float32-modulation", shape, "bfloat16", "float32") for op in ROW_NORMS]
    others.append(gated_case("mixed", shape, "bfloat16", "gelu", up="float32"))
    blocks = (0, 0), (0, 1), (1, 0)
    return [
        *map(sizing.scaled_down, workloads.only_kind(workloads.select(dtype="float32"), "rows")),
        *(case for family in ROW_FAMILIES for case in family.checked),
        *with_backward(others),
        *(dequantize_case("int8", shape, "float16", "int8", block, "bfloat16") for block in blocks),
    ]


def assert_same(theirs, ours, dtypes, float32_limit=accuracy.FLOAT32_LIMIT):
    """A peer rounds after each step, so with a 16-bit operand it may be a few of those roundings away."""
    limit = max((4 * torch.finfo(dtype).eps for dtype in dtypes if dtype.itemsize == 2), default=float32_limit)
    assert (theirs.shape, theirs.dtype) == (ours.shape, ours.dtype)
    assert accuracy.relative_error(theirs, ours.double()) <= limit


def test_each_peer_of_a_row_operator_computes_what_we_do(called, subtests):
    served = set()
    for case in row_cases():
        trial = build(case, CPU)
        for peer in trial.peers().keys() & {"torch_npu", "mindiesd"}:
            with subtests.test(f"{peer}: {case}"):
                called.clear()
                theirs, ours = trial.peers()[peer]()(), trial.run()
                assert theirs.keys() == ours.keys()
                limit = accuracy.FLOAT32_GRADIENT_LIMIT if trial.backward else accuracy.FLOAT32_LIMIT
                for name, own in ours.items():
                    assert_same(theirs[name], own, [one.dtype for one in (own, *trial.given.values())], limit)
                served |= {(case.op, name, trial.backward) for name in called or [peer]}

    both_ways = {
        "ada_rms_norm": ["npu_rms_norm"],
        "gated_residual_ada_layer_norm": ["npu_add_layer_norm"],
        "norm_rope": ["npu_rms_norm", "npu_rotary_mul"],
        "gated_activation": ["npu_swiglu", "npu_geglu"],
        "gelu_tanh": ["npu_gelu"],
    }
    assert served == {
        *((op, name, backward) for op, names in both_ways.items() for name in names for backward in (False, True)),
        ("gated_residual_ada_rms_norm", "npu_add_rms_norm", False),
        ("gated_residual_ada_rms_norm", "npu_rms_norm", True),
        ("ada_layer_norm", "mindiesd", False),
        ("dequantize", "npu_anti_quant", False),
    }
    assert {name for _, name, backward in served if backward} == set(filter(has_a_derivative, STAND_INS))


def test_the_peer_of_adamw_takes_our_step(called):
    served = []
    for case in adam_variants("small", [(33, 40), (700,)]):
        ours, theirs = build(case, CPU), build(case, CPU)
        if "torch_npu" in theirs.peers():
            ours.run()
            theirs.peers()["torch_npu"]()()
            for name, tensors in ours.lists.items():
                for own, other in zip(tensors, theirs.lists[name], strict=True):
                    assert_same(other, own, [own.dtype])
            served.append(str(case))
    assert {"adam small float32", "adam functional small float32", "adam stochastic small bfloat16"} <= set(served)
