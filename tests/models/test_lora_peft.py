"""Real PEFT under `patch`, with its options and with changes between calls."""

import copy

import own_models as own
import peft
import pytest
import torch
import torch.distributed as dist
from own_models import compare, inputs, outcome
from support import DEVICE
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

import fused_ops

LAYERS = ["q", "k", "v", "out", "up", "down"]


@pytest.fixture(autouse=True)
def _formulas(monkeypatch):
    monkeypatch.setenv("FUSED_OPS_BACKEND", "torch")


def add(model, name="default", **options):
    config = peft.LoraConfig(r=2, lora_alpha=1, target_modules=LAYERS, init_lora_weights=False, **options)
    return peft.inject_adapter_in_model(config, model, adapter_name=name)


def make(**options):
    model = add(own.Denoiser(depth=1).to(DEVICE), **options)
    twin = copy.deepcopy(model)
    return model, twin, fused_ops.patch(twin)


def tuners(*models):
    return [one for model in models for one in model.modules() if isinstance(one, peft.tuners.lora.LoraLayer)]


@pytest.mark.parametrize("options", [{}, {"lora_dropout": 0.5}, {"use_rslora": True}], ids=str)
def test_options_that_are_fused(options):
    model, twin, report = make(**options)
    assert compare(model, twin) == own.FUSED
    assert "linear" in report.fused["blocks.0"]
    assert not report.left_alone


@pytest.mark.parametrize(("options", "reason"), [({"use_dora": True}, "DoRA"), ({"lora_bias": True}, "has a bias")])
def test_variants_give_eagers_result_and_are_named(options, reason):
    model, twin, report = make(**options)
    compare(model, twin)
    assert reason in str(report)


def test_a_new_scale_is_used_and_needs_no_trace():
    model, twin, _ = make()
    compare(model, twin)
    with fused_ops.record_fusions() as traced:
        for scale in (0.25, 3.0):
            for layer in tuners(model, twin):
                layer.set_scale("default", scale)
            compare(model, twin)
    assert traced.graphs == 0


def test_two_adapters_then_one_merged_then_none():
    model = add(add(own.Denoiser(depth=1).to(DEVICE)), "second")
    fused_ops.patch(twin := copy.deepcopy(model))
    changes = [
        lambda layer: layer.set_adapter(["default", "second"]),
        lambda layer: layer.merge(adapter_names=["second"]),
        lambda layer: layer.unmerge() or layer.enable_adapters(False),
    ]
    losses = set()
    for change in changes:
        for layer in tuners(model, twin):
            change(layer)
        compare(model, twin)
        losses.add(round(outcome(twin)[0][0].item(), 4))
    assert len(losses) == 3


class Products(TorchDispatchMode):
    """Notes the ops that touch a whole stream, apart from ours."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.name())
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("has_gradients", [True, False])
def test_under_autocast_q_k_and_v_are_one_call_and_no_stream_is_cast(has_gradients):
    model, twin, _ = make()
    given = [one.detach().bfloat16().requires_grad_(one.requires_grad) for one in inputs()]
    for param in [*model.parameters(), *twin.parameters()]:
        param.data = param.data if param.requires_grad else param.data.bfloat16()
    with torch.autocast(DEVICE.type, torch.bfloat16), torch.set_grad_enabled(has_gradients):
        expected = own.loss_of(model, given)
        with Products() as seen:
            loss = twin.blocks[0](*given)
        torch.testing.assert_close(own.loss_of(twin, given), expected, rtol=0.05, atol=0)
    assert loss.dtype == torch.bfloat16
    assert seen.names.count("fused_ops::_linear_forward") == 4
    assert "aten::_to_copy" not in seen.names


def test_a_step_of_the_optimizer_and_fsdp2_leave_no_stale_weight():
    model, twin, report = make()
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    try:
        for module in (*twin.blocks, twin):
            fully_shard(module, mesh=dist.init_device_mesh(DEVICE.type, (1,)), reshard_after_forward=True)
        losses = []
        for one in (model, twin):
            optimizer = torch.optim.SGD([param for param in one.parameters() if param.requires_grad], lr=0.5)
            for _ in range(3):
                losses.append(outcome(one)[0][0])
                optimizer.step()
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(losses[3:], losses[:3], rtol=1e-4, atol=0)
    assert "linear" in report.fused["blocks.0"]
