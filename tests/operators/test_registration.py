import numpy
import pytest
import torch
from fused_ops_autotune.cases.catalog import ROW_FAMILIES
from fused_ops_autotune.cases.modulation import OPERANDS
from support import (
    assert_near,
    compare,
    forward_cases,
    has_backward,
    main_kernels,
    randn,
    row_operands,
    small_call,
    tensor,
)
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import fused_ops
from fused_ops import aclnn
from fused_ops.ops.foreach.operators import LIST_OPERATORS
from fused_ops.rewrite.private_copy import PRIVATE_COPY

OTHER_ROW_OPS = [op for family in ROW_FAMILIES for op in family.ops if op not in OPERANDS]
WITH_TRANSPOSED_RESULTS = ["modulate", "gated_residual"]


@pytest.fixture(autouse=True)
def _one_compilation_only():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


class Capture(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "fused_ops":
            self.calls[func] = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.detach().clone(), args)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("op", OPERANDS)
def test_opcheck_rows(op):
    given = row_operands(op, (2, 3, 8), torch.float32) | {OPERANDS[op][0]: randn(2, 8, 3).mT}
    arguments = (*(value.requires_grad_() for value in given.values()), *[1e-5] * ("norm" in op))
    torch.library.opcheck(getattr(torch.ops.fused_ops, op).default, arguments)


def arguments_of(op, batch=2, seq=3):
    if op == "gelu_tanh":
        return {"x": randn(batch, seq, 16), "prefix": randn(batch, seq, 11)}
    if op != "norm_rope":
        return small_call([case for case in forward_cases(op) if case.dtype == "float32"][-1], batch, seq)
    streams = randn(batch, seq, 3, 8), randn(batch, 3, seq + 4, 8).transpose(1, 2)
    tables = {"cos": randn(seq + 4, 4), "sin": randn(seq + 4, 4), "start": seq}
    return {"x": streams, "weight": (randn(8), randn(8)), "bias": (randn(8), randn(8)), "norm": "layer", **tables}


@pytest.mark.parametrize("op", OTHER_ROW_OPS)
def test_opcheck_other_row_operators(op):
    with Capture() as capture:
        getattr(fused_ops, op)(**arguments_of(op))
    ((overload, (x, *others)),) = capture.calls.items()
    torch.library.opcheck(overload, (x.requires_grad_(has_backward(op)), *others))


@pytest.mark.parametrize("op", OTHER_ROW_OPS)
@pytest.mark.integration
def test_other_row_operators_compile_once_for_any_number_of_tokens(op):
    compiled = torch.compile(getattr(fused_ops, op), fullgraph=True, dynamic=True)
    for batch, seq in [(2, 5), (4, 7), (6, 17)]:
        with fused_ops.record_launches() as launches:
            compare(op, function=compiled, **arguments_of(op, batch, seq))
        assert [launch.kernel for launch in launches[:2]] == main_kernels(forward_cases(op)[0])


def call_list_operator(name, lists, scalars):
    """Passes as many of the lists as the operator takes."""
    operator = LIST_OPERATORS[name]
    return getattr(fused_ops, name)(*lists[: len(operator.arguments)], *([scalars] if operator.scalars else []))


def test_opcheck_every_other_op():
    def lists(count):
        return [[randn(3, 2).t().abs(), randn(5).abs()] for _ in range(count)]

    params = [value.requires_grad_() for value in lists(1)[0]]
    with Capture() as capture:
        for name in LIST_OPERATORS:
            call_list_operator(name, lists(3), [1, 2])
        fused_ops.adamw_step_(*lists(4), [tensor(1.0), tensor(2.0)], lr=tensor(0.1))
        for op in OPERANDS:
            compare(op, **row_operands(op, (2, 3, 8), torch.float32))
        for op in WITH_TRANSPOSED_RESULTS:
            getattr(fused_ops, op)(**row_operands(op, (2, 3, 8), torch.float32), transposed_result=True)
        for op in OTHER_ROW_OPS:
            compare(op, **arguments_of(op))
        (params[0].sum() + params[1].sum()).backward()
        fused_ops.foreach_norm(*lists(1))
        fused_ops.clip_grad_norm_(params, 0.5)
        fused_ops.optim.AdamW(params, amsgrad=True, ema_decay=0.9, max_grad_norm=1.0).step()
        accumulating = fused_ops.optim.AccumulatingAdam(params)
        accumulating.accumulate()
        accumulating.step()
        torch.ops.fused_ops._check_outputs(*lists(1), ["out[0]", "out[1]"])  # only a compiled graph calls it
        PRIVATE_COPY(params[0])
        adapter = fused_ops.Adapter(randn(2, 8).requires_grad_(), randn(4, 2).requires_grad_(), 0.5)
        layer = {"weight": randn(4, 8).mul(20).to(torch.int8), "weight_scale": 0.25, "adapters": [adapter]}
        fused_ops.linear(randn(3, 8), **layer).sum().backward()
        with torch.inference_mode():  # elsewhere, this op is taken apart before a mode sees it
            fused_ops.linear(randn(3, 8), randn(4, 8))
    registered = {
        name.split("::")[1] for name in torch._C._dispatch_get_all_op_names() if name.startswith("fused_ops::")
    }
    assert registered == {op._opname for op in capture.calls}
    for op, arguments in capture.calls.items():
        torch.compiler.reset()
        # Outputs that start as NaN cannot be compared with themselves.
        torch.library.opcheck(op, torch.utils._pytree.tree_map_only(torch.Tensor, torch.nan_to_num, arguments))
    for name in registered:
        for key in ["CompositeImplicitAutograd"] if name == "linear" else ["CPU", "CUDA", "PrivateUse1"]:
            assert torch._C._dispatch_has_kernel_for_dispatch_key(f"fused_ops::{name}", key)


@pytest.mark.parametrize("op", OPERANDS)
@pytest.mark.integration
def test_inductor_with_dynamic_shapes(op):
    compiled = torch.compile(getattr(fused_ops, op), fullgraph=True, dynamic=True)
    for batch, seq, width in [(2, 3, 16), (4, 7, 24)]:
        given = row_operands(op, (batch, seq, width), torch.float32) | {OPERANDS[op][0]: randn(batch, width, seq).mT}
        with fused_ops.record_launches() as launches:
            compare(op, **given, function=compiled)
        assert [launch.kernel for launch in launches] == [f"{op}_forward", f"{op}_backward", "column_sums"]


@pytest.mark.parametrize("op", WITH_TRANSPOSED_RESULTS)
@pytest.mark.integration
def test_inductor_knows_the_strides_of_a_transposed_result(op):
    def program(**given):
        return getattr(fused_ops, op)(**given).mT.view(-1).view_as(given["x"].mT).mT

    compiled = torch.compile(program, fullgraph=True, dynamic=True)
    for shape in [(2, 3, 16), (4, 7, 24)]:
        compare(op, **row_operands(op, shape, torch.float32), function=compiled, transposed_result=True)


@pytest.mark.integration
def test_list_operators_and_aclnn_compile():
    def program(lists, step, lr, x, out):
        p, g, m, v = lists
        fused_ops.foreach_addcmul_(p, g, g, [0.5, 2.0])
        fused_ops.adamw_step_(p, g, m, v, [step, step], lr=lr)
        aclnn.apply_adam_w_v2(p[0], m[0], v[0], None, g[0], step, 0.1, 0.9, 0.99, 0.1, 1e-8, False, True)
        aclnn.modulate(x, x[:, 0], out=out)
        aclnn.foreach_addcmul_scalar_list(g[1:], p[1:], p[1:], lr.reshape(1), out=m[1:])
        return fused_ops.foreach_addcmul(p, m, v, [1, 2]), aclnn.ada_layer_norm_v2(x, x[:, 0], x[:, 1])

    compiled = torch.compile(program, fullgraph=True, dynamic=True)
    for size, lr in [(5, 0.1), (9, 0.2)]:
        inputs = [[randn(size).abs(), randn(3, size).abs()] for _ in range(4)], tensor(2.0), tensor(lr)
        inputs += randn(2, size, 8), randn(2, 8, size).mT
        copies = torch.utils._pytree.tree_map(torch.clone, inputs)
        ours, theirs = (torch.utils._pytree.tree_leaves((f(*a), a)) for f, a in ((compiled, inputs), (program, copies)))
        for got, expected in zip(ours, theirs, strict=True):
            assert_near(got, expected, 0)
    for spoilt, name in [(inputs[0][2][1], "exp_avgs"), (inputs[-1], "out")]:
        size = spoilt.untyped_storage().nbytes()
        spoilt.untyped_storage().resize_(0)
        with pytest.raises(fused_ops.ArgumentError, match=f"{name}.* freed"):
            compiled(*inputs)
        spoilt.untyped_storage().resize_(size)


@pytest.mark.integration
def test_every_elementwise_operator_compiles():
    def program(lists, weight):
        return [call_list_operator(name, lists, scalars) for name in LIST_OPERATORS for scalars in (0.25, weight)]

    compiled = torch.compile(program, fullgraph=True, dynamic=True)
    for size, weight in [(5, 0.1), (9, 0.2)]:
        inputs = [[randn(size).abs() + 1, randn(size, 3).t().abs() + 1] for _ in range(3)], tensor(weight)
        copies = torch.utils._pytree.tree_map(torch.clone, inputs)
        with fused_ops.record_launches() as launches:
            results = compiled(*inputs)
        assert len(launches) == 2 * len(LIST_OPERATORS)
        torch.testing.assert_close((results, inputs), (program(*copies), copies), rtol=0, atol=0)


@pytest.mark.integration
def test_norms_and_clipping_compile():
    def program(params):
        return fused_ops.foreach_norm(params), fused_ops.clip_grad_norm_(params, 0.5, error_if_nonfinite=True)

    compiled = torch.compile(program, fullgraph=True, dynamic=True)
    for size in (5, 9):
        ours = [randn(size), randn(3, size, dtype=torch.bfloat16)]
        theirs = [param.clone() for param in ours]
        for param in (*ours, *theirs):
            param.grad = 3 * param
        torch.testing.assert_close(compiled(ours), program(theirs), rtol=0, atol=0)
        torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs], rtol=0, atol=0)
        assert not torch.equal(ours[0].grad, 3 * ours[0])
    ours[0].grad[0] = float("inf")
    with pytest.raises(RuntimeError, match="non-finite"):
        compiled(ours)


@pytest.mark.parametrize("form", [float, numpy.float64, torch.tensor], ids=["number", "numpy", "tensor"])
def test_a_scheduled_number_is_not_compiled_in(form):
    def program(param, average, value):
        fused_ops.foreach_lerp_([average], [param], value)
        fused_ops.clip_grad_norm_([param], value)

    def graphs_of(function):
        compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
        before = counters["stats"]["unique_graphs"]
        for value in (0.25, 0.5, 0.75, 0.875):
            param, average = tensor([1, 1]), tensor([0, 0])
            param.grad = tensor([3, 4])
            compiled(param, average, form(value))
            assert_near(average, [value, value])
            assert_near(param.grad, [0.6 * value, 0.8 * value])
        return counters["stats"]["unique_graphs"] - before

    def arithmetic(param, average, value):
        average.copy_(param * value)
        param.grad.copy_(param.grad * value / 5)

    # That is one graph, except that torch 2.7 compiles any code once more when a Python float first changes.
    with torch._dynamo.config.patch(error_on_recompile=False):
        assert graphs_of(program) == graphs_of(arithmetic) <= 2


def test_cuda_graphs_never_hold_an_upload():
    """torch skips an op that has the tag. One that lacks tags must be stopped while it traces."""
    op = torch.ops.fused_ops.foreach_norm.default
    if hasattr(torch.Tag, "cudagraph_unsafe"):
        assert torch.Tag.cudagraph_unsafe in op.tags
    else:
        with FakeTensorMode():
            tensors = [torch.empty(3, device="cuda")]
            fused_ops.foreach_norm(tensors)
            with (
                inductor_config.patch({"triton.cudagraphs": True}),
                pytest.raises(fused_ops.ArgumentError, match="CUDA graphs"),
            ):
                fused_ops.foreach_norm(tensors)
