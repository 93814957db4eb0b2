"""Ranks that come late to the comparison of norms. One process plays each rank in turn."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fused_ops import ArgumentError
from fused_ops.optim import AdamW


@pytest.fixture
def step(monkeypatch):
    """Gives a function that steps an optimizer as one of three ranks, with a gradient of some norm."""
    store = dist.HashStore()
    monkeypatch.setattr("fused_ops.torch_internals.job_store", lambda: store)
    monkeypatch.setattr("fused_ops.optim.clipping._PATIENCE_SECONDS", 0.0)
    monkeypatch.setattr("fused_ops.ops.shards.world_size", lambda: 3)
    monkeypatch.setattr(dist, "get_world_size", lambda: 3)
    monkeypatch.setattr(dist, "get_backend", lambda: "gloo")

    def as_rank(rank, norm, optimizer=None):
        optimizer = optimizer or AdamW([torch.ones(1)], max_grad_norm=1.0, ema_decay=0.5)
        optimizer.param_groups[0]["params"][0].grad = torch.tensor([norm])
        with mock.patch.object(dist, "get_rank", return_value=rank):
            optimizer.step()
        return optimizer

    return as_rank


def test_replicas_with_two_optimizers_are_not_refused(step):
    for rank in range(3):
        for norm in (2.0, 3.0):
            assert step(rank, norm).grad_norm == norm


@pytest.mark.parametrize("first_norm", [0.0, torch.inf])
def test_parts_are_refused_after_a_first_norm_that_says_nothing(step, first_norm):
    optimizers = [step(rank, first_norm) for rank in range(3)]
    step(0, 2.0, optimizers[0])
    with pytest.raises(ArgumentError, match="3 on rank 1 and 2 on rank 0"):
        step(1, 3.0, optimizers[1])


def test_swapping_searches_for_zero_once(step):
    optimizer = step(0, 2.0)
    with mock.patch("fused_ops.optim.surroundings.is_one_ranks_part", return_value=False) as search:
        for _ in range(2):
            with optimizer.swap_ema():
                pass
    search.assert_called_once()
