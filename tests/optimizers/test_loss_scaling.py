"""torch_npu's scaler protocol, and `fused_unscale`."""

import copy
import inspect
import pickle

import pytest
import torch
from support import DEVICE, assert_near, tensor
from torch.amp.grad_scaler import OptState

from fused_ops import ArgumentError
from fused_ops.optim import AccumulatingAdam, Adam, AdamW

every_kind = pytest.mark.parametrize("kind", [Adam, AdamW, AccumulatingAdam])


class NpuScaler(torch.amp.GradScaler):
    """Behaves as torch_npu 2.7.1's: it passes itself, and may report an overflow only through `_has_overflow`."""

    _has_overflow = False

    def _unscale_grads_(self, *arguments):
        found = super()._unscale_grads_(*arguments)
        self._has_overflow = any(found.values())
        return {device: torch.zeros_like(flag) for device, flag in found.items()}

    def step(self, optimizer):
        assert optimizer._step_supports_amp_scaling
        optimizer.step(grad_scaler=self)
        self._per_optimizer_states[id(optimizer)]["stage"] = OptState.STEPPED


@pytest.mark.usefixtures("every_backend")
@every_kind
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize(("scaler_kind", "fused_unscale"), [(NpuScaler, True), (torch.amp.GradScaler, False)])
def test_one_unscaling_and_a_skip_on_overflow(kind, unscale, scaler_kind, fused_unscale):
    param = tensor([1.0, 2.0]).requires_grad_()
    optimizer = kind([param], lr=0.25, betas=(0.5, 0.5), fused_unscale=fused_unscale)
    scaler = scaler_kind(DEVICE.type, init_scale=1024)
    for factor, exp_avg in [(3.0, 1.5), (float("inf"), 1.5), (1.0, 1.25)]:
        before = param.detach().clone()
        optimizer.zero_grad()
        scaler.scale(factor * param.sum()).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        assert_near(optimizer.state[param]["exp_avg"], [exp_avg] * 2)
        assert torch.equal(param, before) == (factor == float("inf"))
    assert optimizer.param_groups[0].get("step", optimizer.state[param].get("step")) == 2


@every_kind
def test_torchs_scaler_is_not_switched_to_the_old_protocol(kind):
    optimizer = kind([tensor([1.0])])
    assert "grad_scaler" not in inspect.signature(optimizer.step).parameters
    with pytest.raises(TypeError, match="closur'"):
        optimizer.step(closur=None)


@every_kind
@pytest.mark.parametrize("fused_unscale", [True, False])
def test_the_choice_survives_copies_and_is_not_loaded(kind, fused_unscale):
    optimizer = kind([tensor([1.0])], fused_unscale=fused_unscale)
    optimizer.load_state_dict(kind([tensor([1.0])], fused_unscale=not fused_unscale).state_dict())
    for one in (optimizer, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert one._step_supports_amp_scaling == fused_unscale


def test_the_choice_is_no_group_option():
    with pytest.raises(ArgumentError, match="set in a group"):
        AdamW([{"params": [tensor([1.0])], "fused_unscale": True}])


@every_kind
def test_by_default_a_scaler_unscales_the_gradients_themselves(kind):
    param, scaler, seen = tensor([1.0]).requires_grad_(), torch.amp.GradScaler(DEVICE.type, init_scale=1024), []
    optimizer = kind([param])
    optimizer.register_step_pre_hook(lambda *_: seen.append(param.grad.item()))
    for factor in (3.0, float("inf")):
        optimizer.zero_grad()
        scaler.scale(factor * param.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert seen == [3.0]
