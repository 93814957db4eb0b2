"""Faults that only real hardware can show."""

import copy

import pytest
import torch
from support import DEVICE, assert_near, randn, tensor

import fused_ops

pytestmark = pytest.mark.device


def module():
    return torch.get_device_module(DEVICE)


def test_list_past_2_to_the_31():
    x = torch.ones(2**31 + 8, dtype=torch.bfloat16, device=DEVICE)
    fused_ops.foreach_addcmul_([x], [x], [x], [2])
    assert (x.min().item(), x.max().item()) == (3, 3)


def test_rows_past_2_to_the_31():
    row, scale = randn(5120, dtype=torch.bfloat16), randn(6, 5120, dtype=torch.bfloat16)
    results = []
    for seq in (75600, 8):
        x = row.repeat(6, seq, 1).requires_grad_()
        out = fused_ops.ada_layer_norm(x, scale, scale)
        results.append((out[-1, -1].clone(), torch.autograd.grad(out, x, x.detach())[0][-1, -1].clone()))
    for large, small in zip(*results, strict=True):
        assert_near(large, small, 2.0**-7)


def test_each_queued_launch_sees_its_own_table():
    busy, one = torch.zeros(2**28, device=DEVICE), [tensor([1.0] * 8)]
    targets = [torch.zeros(8, device=DEVICE) for _ in range(300)]
    fused_ops.foreach_addcmul(one, one, one, [1])
    for _ in range(300):
        busy.add_(1)
    for index, target in enumerate(targets):
        fused_ops.foreach_addcmul_([target], one, one, [index])
    assert torch.stack(targets)[:, 0].tolist() == list(range(300))


def test_current_stream_is_used():
    with module().stream(module().Stream()):
        x = torch.zeros(2**13, 2**13, device=DEVICE)
        for _ in range(50):
            x.add_(1)
        assert fused_ops.modulate(x).eq(50).all()


def _optimizer(**options):
    params = [randn(1000).requires_grad_(), randn(33, dtype=torch.bfloat16).requires_grad_()]
    for param in params:
        param.grad = torch.randn_like(param)
    return params, fused_ops.optim.AdamW(params, lr=tensor(0.1), max_grad_norm=1.0, ema_decay=tensor(0.9), **options)


def test_graph_replay_follows_step_and_lr():
    params, optimizer = _optimizer(capturable=True)
    optimizer.step()
    twins, twin = copy.deepcopy((params, optimizer))
    graph = module().CUDAGraph() if DEVICE.type == "cuda" else module().NPUGraph()
    with module().graph(graph):
        optimizer.step()
    for replay in range(5):
        for one in (optimizer, twin):
            one.param_groups[0]["lr"].fill_(0.1 / (replay + 1))
        for size in range(1, 80):  # turns over every cache of tables
            fused_ops.foreach_addcmul(*[[randn(size)]] * 3, [size + replay])
        graph.replay()
        twin.step()
    assert all(map(torch.equal, params, twins))
    assert optimizer.state[params[0]]["step"].item() == 6


def test_step_under_a_grad_scaler_never_waits():
    params, optimizer = _optimizer(fused_unscale=True)
    scaler = torch.amp.GradScaler(DEVICE.type)
    params[1].grad = None
    scaler.scale(params[0].sum()).backward()
    optimizer.step()
    module().set_sync_debug_mode("error")
    try:
        scaler.step(optimizer)
    finally:
        module().set_sync_debug_mode("default")
    assert optimizer.state[params[0]]["step"].item() == 2


def test_checkpoint_loaded_on_the_cpu(tmp_path):
    params, optimizer = _optimizer()
    optimizer.step()
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    optimizer.load_state_dict(torch.load(tmp_path / "state.pt", map_location="cpu"))
    optimizer.step()
    assert optimizer.state[params[0]]["step"].item() == 2
    assert optimizer.param_groups[0]["lr"].device == DEVICE


def test_offloaded_parameters_share_the_norm():
    params = [torch.zeros(1, device=device, requires_grad=True) for device in (DEVICE, "cpu")]
    for param, value in zip(params, (3.0, 4.0), strict=True):
        param.grad = torch.full_like(param, value)
    optimizer = fused_ops.optim.AdamW(params, max_grad_norm=1.0)
    optimizer.step()
    assert_near(optimizer.grad_norm, 5.0)
    assert_near(optimizer.state[params[1]]["exp_avg"], [0.08])


def test_launch_goes_to_the_tensors_device():
    if module().device_count() < 2:
        pytest.skip("needs a second accelerator")
    x = torch.ones(4, 8, device=torch.device(DEVICE.type, 1))
    with module().device(0):
        assert fused_ops.modulate(x, x).eq(2).all()
        assert fused_ops.foreach_addcmul([x], [x], [x], [2])[0].eq(3).all()
