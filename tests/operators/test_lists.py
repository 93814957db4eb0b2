import pytest
import torch
from support import DEVICE, FLOATS, adamw_oracle, assert_accurate, assert_near, observed, randn, tensor

from fused_ops import ArgumentError, abi, adamw_step_, foreach_addcmul, foreach_addcmul_, record_launches


def ones(*sizes):
    return [torch.ones(size, device=DEVICE) for size in sizes]


def state(param):
    return [param], [randn(*param.shape, dtype=param.dtype)], [torch.zeros_like(param)], [torch.zeros_like(param)]


@pytest.mark.emulated
@pytest.mark.usefixtures("every_backend")
@pytest.mark.parametrize("as_tensor", [False, True])
def test_int32_is_exact_and_wraps(as_tensor):
    x1, x2, x3 = ([tensor(values, torch.int32)] for values in ([2**31 - 1, 1], [1, 2**16 + 1], [1, 2**16]))
    scalar = 2**24 + 1
    foreach_addcmul_(x1, x2, x3, tensor([scalar], torch.int32) if as_tensor else [scalar])
    assert x1[0].tolist() == [-(2**31) + 2**24, 2**16 + 1]


@pytest.mark.parametrize("sizes", [[4, 0], [0, 4], [3, 0, 0, 5], [0] * 1000 + [2], [0], []], ids=lambda s: str(s[-4:]))
def test_empty_tensors(sizes):
    x1 = ones(*sizes)
    foreach_addcmul_(x1, ones(*sizes), ones(*sizes), list(range(len(sizes))))
    assert [value.tolist() for value in x1] == [[1.0 + index] * size for index, size in enumerate(sizes)]


@pytest.mark.emulated
def test_mixed_dtypes_are_grouped():
    x = [tensor([1, 2], dtype) for dtype in (torch.int32, torch.float32, torch.bfloat16, torch.float32)]
    with record_launches() as launches:
        results = foreach_addcmul(x, x, x, torch.tensor([2, 0.5, 1, -1]))
    assert [result.tolist() for result in results] == [[3, 10], [1.5, 4], [2, 6], [0, -2]]
    assert len(launches) == 3


@pytest.mark.emulated
@pytest.mark.usefixtures("every_backend")
@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_adamw_accuracy(dtype, amsgrad):
    p, g, m, v, v_max = (randn(3000, dtype=dtype) for _ in range(5))
    v, v_max, step = v.abs(), v_max.abs() if amsgrad else None, tensor([7], torch.int64)
    oracle, moments = adamw_oracle(p, g, m, v, 7, v_max, lr=0.125, maximize=amsgrad)
    with record_launches() as launches:
        options = {"max_exp_avg_sqs": [v_max], "maximize": True, "lr": tensor(0.125)} if amsgrad else {"lr": 0.125}
        adamw_step_([p], [g], [m], [v], [step], **options)
    for got, wanted in [(p, oracle), (m, moments["exp_avg"]), (v, moments["exp_avg_sq"])]:
        assert_accurate(got, wanted)
    if amsgrad:
        assert_accurate(v_max, moments["max_exp_avg_sq"])
    assert (step.item(), len(launches)) == (7, 1)


@pytest.mark.emulated
@pytest.mark.parametrize(
    "betas", [(0.9, 0.999), (0.0, 0.0), (0.5, 0.74), (0.76, 0.99999), (0.9999, 0.9999999)], ids=str
)
def test_update_alone_is_accurate_at_every_step(betas):
    counts = [1, 2, 5, 500, 10**5, 10**7]
    params, grads, ms, vs = ([make(randn(64)) for _ in counts] for make in (torch.zeros_like, abs, abs, abs))
    expected = [
        adamw_oracle(*entry, lr=1e-3, betas=betas)[0] for entry in zip(params, grads, ms, vs, counts, strict=True)
    ]
    adamw_step_(params, grads, ms, vs, [torch.tensor(t) for t in counts], lr=1e-3, beta1=betas[0], beta2=betas[1])
    for param, oracle in zip(params, expected, strict=True):
        assert_accurate(param, oracle, 1e-6)


@pytest.mark.emulated
def test_decay_comes_before_the_update():
    p = ones(1)
    adamw_step_(p, ones(1), [tensor([0.0])], [tensor([0.0])], [tensor(1.0)], lr=0.5, weight_decay=0.5)
    assert_near(p[0], [0.25])


@pytest.mark.emulated
@pytest.mark.parametrize(
    "make",
    [
        lambda: randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        lambda: randn(6, 7).t(),
        lambda: randn(6, 9)[:, 2:5],
        lambda: randn(65)[1:],
    ],
    ids=["channels_last", "transposed", "column slice", "misaligned"],
)
def test_elements_pair_by_logical_index(make):
    lists = state(param := make())
    address, (oracle, _) = param.data_ptr(), adamw_oracle(*(tensors[0] for tensors in lists), 1, lr=0.1)
    adamw_step_(*lists, [tensor(1.0)], lr=0.1)
    assert_accurate(param, oracle)
    assert param.data_ptr() == address


@pytest.mark.emulated
def test_dense_layouts_cost_no_copy_and_misaligned_entries_slow_only_themselves():
    x = [randn(2, 30, 4, 5).contiguous(memory_format=torch.channels_last), randn(65)[1:]]
    with observed() as seen:
        results = foreach_addcmul(x, x, x, [1, 1])
    ((plan, (uploaded, _)),) = seen
    assert plan.workspace_bytes == uploaded.nbytes
    assert uploaded[2:].view(2, -1)[:, abi.ALIGNED].tolist() == [1, 0]
    assert results[0].stride() == x[0].stride()
    assert_near(results[1], x[1] + x[1] * x[1])


@pytest.mark.emulated
def test_the_manifest_follows_a_reused_address():
    buffer = torch.zeros(64, device=DEVICE)
    views = [buffer[:8], buffer[:32], buffer[:32].view(4, 8).t(), buffer[:16].view(torch.int32), buffer[:32:2]]
    for view in views:
        buffer.zero_()
        factor = torch.arange(1, view.numel() + 1, device=DEVICE).view(view.shape).to(view.dtype)
        foreach_addcmul_([view], [factor], [factor], [1])
        assert torch.equal(view, factor * factor)
        assert buffer.view(torch.int32).count_nonzero() == view.numel()


@pytest.mark.usefixtures("every_backend")
def test_autograd_notices_the_write():
    for write in (
        lambda p: adamw_step_(*state(p), [tensor(1.0)], lr=0.1),
        lambda p: foreach_addcmul_([p], [p], [p], [1]),
    ):
        param = randn(4).requires_grad_()
        loss = (param * param).sum()
        with torch.no_grad():
            write(param)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.emulated
def test_disjoint_interleaved_views_and_exact_aliases_are_fine():
    base = torch.full((4, 6), 2.0, device=DEVICE)
    halves = [base[:, :3], base[:, 3:]]
    foreach_addcmul_(halves, halves, halves, [1, 2])
    assert base.tolist() == [[6, 6, 6, 10, 10, 10]] * 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"x2": a[:1]}, "x2 has 1 tensors; expected 2"),
        (lambda a: {"x3": ones(4, 5)}, r"x3\[1\] has shape \[5\]; expected \[4\]"),
        (lambda a: {"x2": [a[0], a[1].half()]}, r"x2\[1\] has dtype float16; expected float32"),
        (lambda a: {"x2": [a[0], a[1].to("meta")]}, r"x2\[1\] is on meta"),
        (lambda a: {"x2": [a[0], a[1].cpu().to_sparse()]}, r"x2\[1\] is a sparse"),
        (lambda a: {"x2": [a[0], None]}, r"x2\[1\] is None"),
        (lambda a: {"x2": a[0]}, "expected a list"),
        (lambda a: {"x2": [a[0], a[1].clone().requires_grad_()]}, "not differentiable"),
        (lambda a: {"x1": [a[0], a[1][:1].expand(4)]}, r"x1\[1\] is written, but"),
        (lambda a: {"x1": [a[0], a[0]]}, "share memory"),
        (lambda a: {"x2": a[::-1]}, "share memory"),
        (lambda a: {"scalars": a[0][:2]}, "share memory"),
        (lambda a: {"scalars": [1]}, "scalars has 1 elements; expected 2"),
        (lambda a: {"scalars": [1, 1j]}, r"scalars\[1\] is 1j"),
        (
            lambda a: {name: [a[0], a[1].int()] for name in ("x1", "x2", "x3")} | {"scalars": [1, 0.5]},
            "expected an int32",
        ),
    ],
)
def test_bad_foreach_input_writes_nothing(change, message):
    x1 = ones(4, 4)
    with pytest.raises(ArgumentError, match=message):
        foreach_addcmul_(**{"x1": x1, "x2": ones(4, 4), "x3": ones(4, 4), "scalars": [1, 1]} | change(x1))
    assert all(value.eq(1).all() for value in x1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: {"lr": -1.0}, "lr is -1.0"),
        (lambda p: {"lr": torch.tensor(float("nan"))}, "lr is nan"),
        (lambda p: {"lr": torch.ones(2)}, "expected one real number"),
        (lambda p: {"beta1": 1.0}, r"beta1 is 1.0; expected a number in \[0, 1\)"),
        (lambda p: {"eps": -1e-8}, "eps"),
        (lambda p: {"weight_decay": "0.1"}, "weight_decay"),
        (lambda p: {"steps": [torch.tensor(0)]}, r"steps\[0\] is 0"),
        (lambda p: {"steps": [1]}, r"steps\[0\] is of type int"),
        (lambda p: {"steps": [torch.ones(2)]}, "expected one element"),
        (lambda p: {"steps": []}, "steps has 0 tensors"),
        (lambda p: {"max_exp_avg_sqs": []}, "max_exp_avg_sqs has 0 tensors"),
        (lambda p: {"exp_avgs": p}, "share memory"),
        (lambda p: {"grads": [p[0].int()]}, r"grads\[0\] has dtype int32"),
    ],
)
def test_bad_adamw_input_writes_nothing(change, message):
    params = ones(4)
    arguments = {"params": params, "grads": ones(4), "exp_avgs": ones(4), "exp_avg_sqs": ones(4)}
    with pytest.raises(ArgumentError, match=message):
        adamw_step_(**arguments | {"steps": [tensor(1.0)], "lr": 0.1} | change(params))
    assert params[0].eq(1).all()


def test_freed_storage_is_refused():
    x1, x2 = ones(4), ones(4)
    foreach_addcmul_(x1, x2, x2, [1])
    x2[0].untyped_storage().resize_(0)
    with pytest.raises(ArgumentError, match=r"x2\[0\].*freed"):
        foreach_addcmul_(x1, x2, x2, [1])


@pytest.mark.usefixtures("every_backend")
def test_dry_run_writes_nothing():
    x1 = [torch.ones(4, 4, device=DEVICE)[:, :2]]
    with record_launches(dry_run=True) as launches:
        foreach_addcmul_(x1, x1, x1, [1])
    assert len(launches) == 1
    assert x1[0].eq(1).all()
