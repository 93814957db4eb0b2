"""One rank of the tests of what could go wrong between ranks: guards_run.py FOLDER RANK WORLD_SIZE."""

import copy
import functools
import math
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from distributed_run import make_model, whole
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from fused_ops import ArgumentError
from fused_ops.ops import shards
from fused_ops.optim import AdamW, AdamW8bit, load_planner

X = torch.arange(8.0)


def mesh():
    return dist.init_device_mesh("cpu", (dist.get_world_size(),))


def true_norm():
    (model := make_model())(X).sum().backward()
    return torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)


def ddp_is_refused_in_backward_unless_told():
    model = DistributedDataParallel(make_model())
    optimizer = AdamW(model.parameters())
    with pytest.raises(ArgumentError, match="before it has been reduced"), optimizer.step_in_backward(0):
        model(X).sum().backward()
    assert not optimizer.state
    optimizer = AdamW((model := make_model()).parameters())
    with optimizer.step_in_backward(0, gradients_are_final=True):
        model(X).sum().backward()
    assert len(optimizer.state) == 6


def ddp_on_one_rank_steps_in_backward():
    for bucket_bytes in (0, 2**28):
        plain, model = make_model(), DistributedDataParallel(make_model())
        expected, optimizer = AdamW(plain.parameters()), AdamW(model.parameters())
        for _ in range(3):
            with expected.step_in_backward(), optimizer.step_in_backward(bucket_bytes):
                (plain(X) + model(X)).sum().backward()
        torch.testing.assert_close([*model.parameters()], [*plain.parameters()], rtol=0, atol=0)


def replicas_agree_whatever_their_order():
    model = DistributedDataParallel(make_model(torch.bfloat16))
    params = list(model.parameters())
    optimizer = AdamW(params[::-1] if dist.get_rank() else params)
    for _ in range(3):
        model((X + dist.get_rank()).bfloat16()).sum().backward()
        optimizer.step()
    own = torch.cat([param.flatten() for param in params]).detach().float()
    dist.broadcast(first := own.clone(), 0)
    assert torch.equal(own, first)


def ranks_cut_buckets_alike():
    """The last parameter's shards differ in size, and the others' gradients are summed by collectives."""

    def trained(bucket_bytes):
        placements = [Replicate()] * 4 + [Shard(0)]
        params = [distribute_tensor(torch.ones(3), mesh(), [one]).requires_grad_() for one in placements]
        optimizer = AdamW(params, betas=(0.0, 0.0))
        parts = [param.to_local(grad_placements=[Partial()]) for param in params[:4]] + [params[4].to_local()]
        loss = sum(part.sum() * (number + 1) for number, part in enumerate(parts))
        with optimizer.step_in_backward(bucket_bytes):
            loss.backward()
        return [whole(optimizer.state[param]["exp_avg"])[0].item() for param in params]

    for bucket_bytes in (8, 20, 32):
        assert trained(bucket_bytes) == [2, 4, 6, 8, 5]


def fsdp1_is_right_or_refused():
    for use_orig_params in (False, True):
        model = FullyShardedDataParallel(make_model(), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
        for make in (AdamW8bit, functools.partial(AdamW, max_grad_norm=1.0)):
            with pytest.raises(ArgumentError, match="FSDP1"):
                make(model.parameters())
        optimizer = AdamW(model.parameters(), max_grad_norm=1.0, ema_decay=0.5, process_group=dist.group.WORLD)
        model(X).sum().backward()
        optimizer.step()
        torch.testing.assert_close(optimizer.grad_norm, true_norm())
        with pytest.raises(ArgumentError, match="FSDP1"):
            optimizer.ema_state_dict(model)
        with pytest.raises(ArgumentError, match="FSDP1"), AdamW(model.parameters()).step_in_backward():
            pass


def a_process_group_sums_the_squares():
    model = make_model()
    kind = functools.partial(AdamW, process_group=dist.group.WORLD)
    zero = ZeroRedundancyOptimizer(model.parameters(), kind, max_grad_norm=1.0)
    model(X).sum().backward()
    zero.step()
    torch.testing.assert_close(zero.optim.grad_norm, true_norm())

    optimizer = copy.deepcopy(kind([torch.ones(4)], max_grad_norm=1.0))
    if dist.get_rank() == 0:  # the other has no gradient at all
        optimizer.param_groups[0]["params"][0].grad = torch.ones(4)
    optimizer.step()
    assert optimizer.grad_norm == 2


def clipping_is_refused_on_parts_and_unchanged_on_replicas():
    def clipped(model):
        optimizer = AdamW(model.parameters(), max_grad_norm=1.0)
        model(X).sum().backward()
        optimizer.step()
        torch.testing.assert_close(optimizer.grad_norm, true_norm())

    with mock.patch("fused_ops.optim.clipping._PATIENCE_SECONDS", 3.0):
        if dist.get_rank() == 0:  # no other rank has this optimizer
            private = AdamW([weight := torch.ones(4)], max_grad_norm=1.0)
            weight.grad = torch.ones(4)
            private.step()
        clipped(DistributedDataParallel(make_model()))
        clipped(DistributedDataParallel(make_model()))

        model = make_model()
        zero = ZeroRedundancyOptimizer(model.parameters(), AdamW, max_grad_norm=1.0)
        model(X * 0).sum().mul(0).backward()
        zero.step()  # the parts agree on a norm of zero
        model(X).sum().backward()
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(ArgumentError, match="only a part of the gradients"):
            zero.step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def averages_are_refused_under_zero():
    model = make_model()
    zero = ZeroRedundancyOptimizer(model.parameters(), AdamW, ema_decay=0.5)
    model(X).sum().backward()
    zero.step()
    with pytest.raises(ArgumentError, match="not this optimizer's"):
        zero.optim.ema_state_dict(model)
    with pytest.raises(ArgumentError, match="under ZeRO"), zero.optim.swap_ema():
        pass


def a_dtensor_outside_fsdp_is_not_read_after_its_step():
    def trained(bucket_bytes):
        weight, early = (distribute_tensor(torch.ones(4), mesh(), [Shard(0)]).requires_grad_() for _ in range(2))
        optimizer = AdamW([weight, early], lr=0.5)
        region = checkpoint(lambda x: (x * weight.detach()).exp(), early, use_reentrant=False)
        with optimizer.step_in_backward(bucket_bytes):
            (region * weight).sum().backward()
        return whole(optimizer.state[early]["exp_avg"])

    torch.testing.assert_close(trained(0), torch.full((4,), 0.1 * math.e))


def our_planner_brings_sharded_state_that_was_not_asked_for():
    def sharded(wrap):
        torch.manual_seed(0)
        return wrap(torch.nn.Sequential(torch.nn.Linear(8, 6), torch.nn.Linear(6, 4)))

    wraps = [
        functools.partial(fully_shard, mesh=mesh()),
        functools.partial(FullyShardedDataParallel, device_id=torch.device("cpu"), use_orig_params=True),
    ]
    for number, wrap in enumerate(wraps):
        folder, model, fresh = Path(sys.argv[1]) / f"planned{number}", sharded(wrap), sharded(wrap)
        optimizer, resumed = AdamW(model.parameters(), amsgrad=True, ema_decay=0.5), AdamW(fresh.parameters())
        model(X).sum().backward()
        optimizer.step()
        dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder)
        state = get_optimizer_state_dict(fresh, resumed)
        dcp.load(state, checkpoint_id=folder, planner=load_planner())
        set_optimizer_state_dict(fresh, resumed, state)
        for old, new in zip(model.parameters(), fresh.parameters(), strict=True):
            assert resumed.state[new].keys() >= optimizer.state[old].keys()
            for key, value in optimizer.state[old].items():
                assert torch.equal(shards.local(resumed.state[new][key]), shards.local(value))


def offloaded_shards_stay_on_the_host():
    """The mesh claims a device, as under FSDP2's CPU offload."""
    on_device, waits = mesh(), mock.Mock()
    param = DTensor.from_local(torch.ones(32, 128), on_device, [Shard(0)]).requires_grad_()
    optimizer = AdamW8bit([param], lr=0.25, weight_decay=0)
    param.grad = torch.ones_like(param)
    with mock.patch.object(type(on_device), "device_type", "meta", create=True):
        optimizer.step()
        floats = optimizer.float_state_dict()["state"][0]["exp_avg"]
        with mock.patch("torch.get_device_module", return_value=waits):
            shards.wait_for_offloading([param])
    waits.synchronize.assert_called_once()
    torch.testing.assert_close(param.to_local(), torch.full((32, 128), 0.75))
    torch.testing.assert_close(floats.to_local(), torch.full((32, 128), 0.1), rtol=0.02, atol=0)


CHECKS = {
    1: [ddp_on_one_rank_steps_in_backward],
    2: [
        ddp_is_refused_in_backward_unless_told,
        replicas_agree_whatever_their_order,
        ranks_cut_buckets_alike,
        fsdp1_is_right_or_refused,
        a_process_group_sums_the_squares,
        clipping_is_refused_on_parts_and_unchanged_on_replicas,
        averages_are_refused_under_zero,
        a_dtensor_outside_fsdp_is_not_read_after_its_step,
        our_planner_brings_sharded_state_that_was_not_asked_for,
        offloaded_shards_stay_on_the_host,
    ],
}

if __name__ == "__main__":
    folder, rank, ranks = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    dist.init_process_group("gloo", init_method=f"file://{folder}/store{ranks}", rank=rank, world_size=ranks)
    for check in CHECKS[ranks]:
        check()
    torch.save([check.__name__ for check in CHECKS[ranks]], folder / f"{rank}of{ranks}.pt")
    dist.barrier()
    dist.destroy_process_group()
