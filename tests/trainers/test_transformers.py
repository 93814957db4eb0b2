"""Our Adafactor beside transformers' own."""

import copy

import pytest
import torch
from support import randn
from transformers import optimization

from fused_ops.optim import Adafactor

MANUAL = {"lr": 0.01, "scale_parameter": False, "relative_step": False, "beta1": 0.9, "weight_decay": 0.1}


def train(optimizer, steps):
    params = optimizer.param_groups[0]["params"]
    for step in steps:
        for param in params:
            param.grad = (param.detach() * (step + 1)).cos()
        optimizer.step()
    return params


@pytest.mark.parametrize("options", [{}, {"warmup_init": True}, MANUAL], ids=["defaults", "warm-up", "manual"])
@pytest.mark.parametrize("order", [1, -1], ids=["ours first", "theirs first"])
def test_a_run_can_change_hands(options, order):
    params = [randn(*shape) for shape in [(24, 40), (6, 5, 3, 3), (50,)]]
    expected = optimization.Adafactor(copy.deepcopy(params), **options)
    train(expected, range(6))
    first_kind, second_kind = [Adafactor, optimization.Adafactor][::order]
    first, second = first_kind(params, **options), second_kind(params)
    train(first, range(3))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    torch.testing.assert_close(train(second, range(3, 6)), expected.param_groups[0]["params"])
    for ours, theirs in zip(second.state.values(), expected.state.values(), strict=True):
        assert ours.keys() == theirs.keys()
        for key in theirs.keys() - {"RMS"} if options is MANUAL else theirs.keys():
            torch.testing.assert_close(
                torch.as_tensor(ours[key]).cpu().float(), torch.as_tensor(theirs[key]).cpu().float()
            )


def test_their_schedule_reads_our_learning_rate():
    rates = []
    for kind in (Adafactor, optimization.Adafactor):
        optimizer = kind([torch.full((4, 4), 3.0, device=randn(1).device)])
        schedule = optimization.AdafactorSchedule(optimizer)
        train(optimizer, range(2))
        rates.append(float(schedule.get_lr()[0]))
    assert rates[0] == pytest.approx(rates[1])
