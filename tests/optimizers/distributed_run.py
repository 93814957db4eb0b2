"""One rank of test_distributed.py: distributed_run.py FOLDER RANK WORLD_SIZE."""

import sys
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import fused_ops

OPTIONS = {"lr": 0.05, "max_grad_norm": 0.1, "ema_decay": 0.5, "seed": 7}


def make_model(dtype=torch.float32):
    """The weights are [5, 8] and [1, 8], so two ranks get uneven shards and an empty one."""
    torch.manual_seed(0)
    sizes = [(8, 5), (5, 8), (8, 1)]
    return torch.nn.Sequential(*(torch.nn.Linear(*size, dtype=dtype) for size in sizes))


def train(model, optimizer, steps, rank=0, ranks=1):
    for step in steps:
        batch = torch.randn(4, 8, generator=torch.Generator().manual_seed(step)).chunk(ranks)[rank]
        model(batch.to(next(model.parameters()).dtype)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def whole(value):
    return (value.full_tensor() if hasattr(value, "full_tensor") else value).detach()


def summary(model, optimizer):
    return [[*map(whole, model.parameters())], [*map(whole, optimizer.ema_parameters())], optimizer.grad_norm]


@torch.no_grad()
def outputs_around_swap(model, optimizer):
    x = torch.ones(8)
    before = model(x)
    with optimizer.swap_ema():
        inside = model(x)
    return [before, inside, model(x)]


def rounded_step(model):
    optimizer = fused_ops.optim.AdamW(model.parameters(), lr=1e-3)
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    return [*map(whole, model.parameters())]


def clipped(mesh, rank):
    """The gradients are sharded unevenly, replicated, left as partial sums, and plain.

    Each whole one is three times 2.
    """
    tensors, twos = dist.tensor, torch.full((3,), 2.0)
    grads = [tensors.distribute_tensor(twos.clone(), mesh, [p]) for p in (tensors.Shard(0), tensors.Replicate())]
    grads += [tensors.DTensor.from_local(torch.full((3,), 0.5 + rank), mesh, [tensors.Partial()]), twos]
    params = [types.SimpleNamespace(grad=grad) for grad in grads]
    return [fused_ops.clip_grad_norm_(params, 3**0.5).full_tensor(), *map(whole, grads)]


def clipped_model(model, clip):
    model(torch.ones(8)).sum().backward()
    return [whole(clip(model.parameters(), 0.1)), *(whole(param.grad) for param in model.parameters())]


def clipped_by_tensor(model, rank=0, ranks=1):
    """With this eps, the gradients' sizes matter."""
    train(
        model, fused_ops.optim.AdamW(model.parameters(), lr=0.5, eps=1.0, max_tensor_norm=0.05), range(2), rank, ranks
    )
    train(model, fused_ops.optim.Lion(model.parameters(), lr=0.01), range(2, 4), rank, ranks)
    return [*map(whole, model.parameters())]


def two_ranks(folder, rank):
    results, mesh = {}, dist.init_device_mesh("cpu", (2,))
    for dtype in (torch.float32, torch.bfloat16):
        model = torch.nn.parallel.DistributedDataParallel(make_model(dtype), gradient_as_bucket_view=True)
        optimizer = fused_ops.optim.AdamW(model.parameters(), **OPTIONS)
        with fused_ops.use_config("adam_update", block=64 << rank):
            train(model, optimizer, range(3), rank, 2)
        results[f"ddp {dtype}"] = summary(model, optimizer)

    model = torch.nn.parallel.DistributedDataParallel(make_model(torch.bfloat16), gradient_as_bucket_view=True)
    train(model, fused_ops.optim.Adafactor(model.parameters(), max_tensor_norm=0.1), range(3), rank, 2)
    results["ddp adafactor"] = [*map(whole, model.parameters())]
    with pytest.raises(fused_ops.ArgumentError, match="one rank's shard"):
        fused_ops.optim.Adafactor(fully_shard(make_model(), mesh=mesh).parameters())
    results["by tensor"] = clipped_by_tensor(fully_shard(make_model(), mesh=mesh), rank, 2)

    # Half replicated, as with tensor parallelism: these gradients must count once.
    params = [
        dist.tensor.distribute_tensor(torch.ones(3), mesh, [p]) for p in (dist.tensor.Shard(0), dist.tensor.Replicate())
    ]
    params.append(torch.ones(3))
    for param in params:
        param.grad = torch.ones_like(param)
    (optimizer := fused_ops.optim.AdamW(params, max_grad_norm=1.0)).step()
    results["mixed norm"] = optimizer.grad_norm
    results["clipped"] = clipped(mesh, rank)
    results["clipped fsdp"] = clipped_model(fully_shard(make_model(), mesh=mesh), fused_ops.clip_grad_norm_)
    results["rounded"] = rounded_step(fully_shard(make_model(torch.bfloat16), mesh=mesh))

    model = fully_shard(make_model(), mesh=mesh)
    optimizer = fused_ops.optim.AdamW(model.parameters(), **OPTIONS)
    train(model, optimizer, range(3), rank, 2)
    results["outputs"] = outputs_around_swap(model, optimizer)
    model.reshard()
    results["fsdp"] = summary(model, optimizer)
    results["shards"] = [list(optimizer.state[layer.weight]["exp_avg"].to_local().shape) for layer in model]
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder / "checkpoint")
    return results


def one_rank(folder, rank):
    model = fully_shard(make_model(), mesh=dist.init_device_mesh("cpu", (1,)))
    optimizer = fused_ops.optim.AdamW(model.parameters(), ema_decay=0.1, max_grad_norm=9.0)
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder / "checkpoint")
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    train(model, optimizer, range(3, 5))
    results = {"resumed": summary(model, optimizer), "seed": optimizer.param_groups[0]["seed"]}

    # From a checkpoint of torch's, which has no average: it must start from the loaded weights.
    torch.nn.init.constant_((model := torch.nn.Linear(1, 1)).weight, 5.0)
    saved = get_state_dict(model, torch.optim.AdamW(model.parameters()))
    dcp.save(dict(zip("mo", saved, strict=True)), checkpoint_id=folder / "torch")
    optimizer = fused_ops.optim.AdamW((model := torch.nn.Linear(1, 1)).parameters(), ema_decay=0.999)
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder / "torch", planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    model(torch.ones(1)).backward()
    optimizer.step()
    return results | {"average": next(optimizer.ema_parameters()).item()}


if __name__ == "__main__":
    folder, rank, ranks = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    dist.init_process_group("gloo", init_method=f"file://{folder}/store{ranks}", rank=rank, world_size=ranks)
    torch.save((two_ranks if ranks == 2 else one_rank)(folder, rank), folder / f"{rank}of{ranks}.pt")
    dist.barrier()
    dist.destroy_process_group()
