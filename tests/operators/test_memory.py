"""Every tensor that reaches a kernel, or is copied, passes one gate."""

import pytest
import torch
from fused_ops_autotune.cases.modulation import OPERANDS
from support import DEVICE, randn, row_operands, tensor
from torch.utils.flop_counter import FlopCounterMode
from unusual_tensors import Opaque, freed, negated, shrunk, wrapped, zero_tensor

import fused_ops
from fused_ops import ArgumentError, aclnn

pytestmark = pytest.mark.usefixtures("every_backend")


def rows(op):
    return row_operands(op, (2, 3, 8), torch.float32), lambda **given: getattr(fused_ops, op)(**given), ()


def addcmul_():
    def call(x1, x2, x3, scalars):
        fused_ops.foreach_addcmul_([x1], [x2], [x3], scalars)

    return {"x1": randn(9), "x2": randn(9), "x3": randn(9), "scalars": randn(1)}, call, ("x1",)


def addcmul_out():
    def call(x1, x2, x3, scalars, out):
        aclnn.foreach_addcmul_scalar_list([x1], [x2], [x3], scalars, out=[out])

    return addcmul_()[0] | {"out": randn(12)}, call, ("out",)


def adamw():
    def call(params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, steps, **settings):
        lists = [params], [grads], [exp_avgs], [exp_avg_sqs], [steps]
        fused_ops.adamw_step_(*lists, max_exp_avg_sqs=[max_exp_avg_sqs], **settings)

    written = {name: randn(9).abs() for name in ("params", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs")}
    settings = {"lr": tensor(0.1), "beta1": tensor(0.5), "eps": tensor(0.25), "weight_decay": tensor(0.5)}
    return written | {"grads": randn(9), "steps": tensor(3.0)} | settings, call, tuple(written)


def norm_out():
    outs = {"out": randn(2, 3, 8), "mean_out": randn(2, 3, 1), "rstd_out": randn(2, 3, 1)}
    return rows("ada_layer_norm")[0] | outs, lambda **given: aclnn.ada_layer_norm_v2(**given)[0] * 1, tuple(outs)


CALLS = {op: (lambda op=op: rows(op)) for op in OPERANDS} | {
    make.__name__: make for make in (addcmul_, addcmul_out, adamw, norm_out)
}
every_call = pytest.mark.parametrize("make", CALLS.values(), ids=CALLS.keys())


def cloned(given):
    return {name: value.clone() for name, value in given.items()}


def values(result):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: torch.empty(t.shape).copy_(t * 1), result)


@every_call
@pytest.mark.parametrize("spoil", [freed, shrunk])
def test_a_storage_that_is_too_short_is_refused_before_any_write(make, spoil):
    given, call, _ = make()
    for name in given:
        trial = cloned(given)
        with pytest.raises(ArgumentError, match=f"^{name}.* storage has been freed or shrunk"):
            call(**trial | {name: spoil(given[name])})
        torch.testing.assert_close(trial, given, rtol=0, atol=0)


@every_call
@pytest.mark.parametrize("disguise", [negated, wrapped])
def test_a_lazy_or_wrapped_tensor_gives_the_plain_result(make, disguise):
    given, call, _ = make()
    plain = cloned(given)
    expected = call(**plain)
    for name in given:
        trial = cloned(given) | {name: disguise(given[name].clone())}
        torch.testing.assert_close(values([call(**trial), trial]), values([expected, plain]), rtol=0, atol=0)


@every_call
def test_a_zero_tensor_is_read_as_zeros_and_never_written(make):
    given, call, written = make()
    for name in given.keys() - {"steps"}:
        trial = cloned(given) | {name: zero_tensor(given[name])}
        if name in written:
            with pytest.raises(ArgumentError, match=f"^{name}.* zero tensors"):
                call(**trial)
        else:
            plain = cloned(given) | {name: torch.zeros_like(given[name])}
            torch.testing.assert_close(values([call(**trial), trial]), values([call(**plain), plain]), rtol=0, atol=0)


def test_a_wrapper_that_reaches_the_implementation_is_refused():
    x = randn(2, 8)
    with pytest.raises(ArgumentError, match="scale is a Opaque with no memory"):
        fused_ops.modulate(x, Opaque(x))
    with pytest.raises(ArgumentError, match=r"x2\[0\] is a Opaque with no memory"):
        fused_ops.foreach_addcmul_([x], [Opaque(x)], [x], [1])


@pytest.mark.parametrize("op", OPERANDS)
def test_backward_from_a_zero_tensor(op):
    given = {name: value.requires_grad_() for name, value in rows(op)[0].items()}
    results = getattr(fused_ops, op)(**given)
    torch.sgn(results[0] if isinstance(results, tuple) else results).sum().backward()
    assert all(value.grad.eq(0).all() for value in given.values())


def test_a_saved_tensor_that_was_freed_is_refused_in_backward():
    x = randn(2, 3, 8).requires_grad_()
    out = fused_ops.ada_rms_norm(x, scale := randn(2, 8))
    scale.untyped_storage().resize_(0)
    with pytest.raises(ArgumentError, match=r"scale .* freed"):
        out.sum().backward()


def at_address(known, storage_bytes, offset):
    """Returns `known` as an allocator that reuses addresses would give it: at the same address, in another storage."""
    start = known.data_ptr() - offset * known.element_size()
    storage = torch._C._construct_storage_from_data_pointer(start, known.device, storage_bytes)
    first = known.new_empty(0).set_(storage, offset, (1,))
    return torch.ops.aten._reshape_alias(first, known.shape, known.stride())  # a view with no check of its bounds


def test_a_tensor_at_a_known_address_is_checked_again():
    known, ones = torch.zeros(8, device=DEVICE), [torch.ones(8, device=DEVICE)]
    for scalar in (0, 1):  # places are kept once they have recurred
        fused_ops.foreach_addcmul_([known], ones, ones, [scalar])
    for storage_bytes, offset in [(16, 0), (32, 4)]:
        with pytest.raises(ArgumentError, match="freed or shrunk"):
            fused_ops.foreach_addcmul_([at_address(known, storage_bytes, offset)], ones, ones, [1])
    fused_ops.foreach_addcmul_([torch._neg_view(known)], ones, ones, [3])
    assert known.eq(-2).all()
    for other, message in [
        (known.view(2, 4), "shape"),
        (known.view(torch.int32), "dtype"),
        (known[:1].expand(8), "share"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            fused_ops.foreach_addcmul_([other], ones, ones, [1])


@pytest.mark.parametrize(
    "mode", [lambda: torch.device(DEVICE), lambda: FlopCounterMode(display=False), torch.inference_mode]
)
def test_no_mode_switches_off_the_checks_of_outputs(mode):
    x, out, scalars = randn(2, 4, 8), randn(3, 4, 8), randn(2)
    before = out.clone()
    with mode():
        for outs in ([out, out], [out[:2], out[1:]], [out[:2], x], [out[:2], out[2].expand(2, 4, 8)]):
            with pytest.raises(ArgumentError, match="share memory"):
                aclnn.foreach_addcmul_scalar_list([x, x], [x, x], [x, x], scalars, out=outs)
        with pytest.raises(ArgumentError, match="share memory"):
            aclnn.modulate(out[:2], out=out[1:])
        with pytest.raises(ArgumentError, match="freed"):
            aclnn.modulate(x, out=freed(x))
    assert torch.equal(out, before)


@pytest.mark.parametrize("make", [addcmul_out, norm_out])
def test_a_freed_output_is_refused_under_compile(make):
    given, call, written = make()
    torch.compiler.reset()
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    compiled(**cloned(given))
    for name in written:
        trial = cloned(given)
        with pytest.raises(ArgumentError, match=f"^{name}.* storage has been freed or shrunk"):
            compiled(**trial | {name: freed(given[name])})
        torch.testing.assert_close(trial, given, rtol=0, atol=0)


def test_one_output_twice_is_refused_under_compile():
    x, out = randn(4), randn(4)
    call = torch.compile(aclnn.foreach_addcmul_scalar_list, backend="aot_eager")
    with pytest.raises(ArgumentError, match="share memory"):
        call([x, x], [x, x], [x, x], randn(2), out=[out, out])


@every_call
def test_the_default_device_and_dtype_change_nothing(make):
    given, call, _ = make()
    plain = cloned(given)
    expected = call(**plain)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            result = call(**given)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close([result, given], [expected, plain], rtol=0, atol=0)
