"""One rank of the tests of 8-bit moments and `step_in_backward`: low_memory_run.py FOLDER RANK WORLD_SIZE."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from distributed_run import whole
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard

import fused_ops
from fused_ops.optim import AdamW, AdamW8bit


def make_model():
    """Rows of whole blocks, which two or three ranks share unevenly; rows that cut blocks; an empty shard."""
    torch.manual_seed(0)
    sizes = [(128, 37), (37, 256), (256, 4096), (4096, 1)]
    return torch.nn.Sequential(*(torch.nn.Linear(*size) for size in sizes))


def sharded_model(ranks):
    model, mesh = make_model(), dist.init_device_mesh("cpu", (ranks,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def train(model, optimizer, steps):
    """On gradients that are the same bits for any number of ranks."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in model.parameters():
            grad = torch.randn(param.shape, generator=generator)
            param.grad = dist.tensor.distribute_tensor(grad, param.device_mesh, param.placements, src_data_rank=None)
        optimizer.step()
        optimizer.zero_grad()


def summary(model, optimizer):
    def gathered(state):
        return {key: whole(value).clone() for key, value in state.items() if isinstance(value, torch.Tensor)}

    return [gathered({"param": param} | optimizer.state[param]) for param in model.parameters()]


def after_backwards(rank, in_backward):
    model = sharded_model(2)
    optimizer = AdamW8bit(model.parameters(), lr=0.01)
    for step in range(2):
        loss = model(torch.randn(3, 128, generator=torch.Generator().manual_seed(2 * step + rank))).square().mean()
        if in_backward:
            with optimizer.step_in_backward(bucket_bytes=0):
                loss.backward()
                stepped_early = all(param.grad is None for param in model.parameters())
            assert stepped_early
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return summary(model, optimizer)


def ddp_refusal():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = AdamW8bit(model.parameters())
    try:
        with optimizer.step_in_backward(bucket_bytes=0):
            model(torch.ones(4)).sum().backward()
    except fused_ops.ArgumentError as error:
        return str(error), len(optimizer.state)
    return None


def saving(folder, rank):
    model = sharded_model(2)
    optimizer = AdamW8bit(model.parameters(), lr=0.01, seed=7)
    train(model, optimizer, range(3))
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder / "checkpoint")
    results = {"saved": summary(model, optimizer)}
    results["floats"] = whole(optimizer.float_state_dict()["state"][0]["exp_avg"])
    train(model, optimizer, range(3, 5))
    results["later"] = summary(model, optimizer)
    return results | {"plain": after_backwards(rank, False), "fused": after_backwards(rank, True), "ddp": ddp_refusal()}


def check_unsharding(model, optimizer):
    """The manual's way from FSDP2 to a model that is not sharded, and back."""
    gathered = StateDictOptions(full_state_dict=True)
    plain_model = make_model()
    plain = AdamW8bit(plain_model.parameters())
    plain.load_state_dict(get_optimizer_state_dict(model, optimizer, options=gathered))
    assert "exp_avg_codes" in plain.state[plain_model[1].weight]

    floats, between = AdamW(plain_model.parameters()), AdamW(model.parameters())
    floats.load_state_dict(plain.float_state_dict())
    set_optimizer_state_dict(model, between, get_optimizer_state_dict(plain_model, floats), options=gathered)
    back = AdamW8bit(model.parameters())
    back.load_state_dict(between.state_dict())
    for before, after in zip(*(one.float_state_dict()["state"].values() for one in (optimizer, back)), strict=True):
        torch.testing.assert_close(whole(after["exp_avg_sq"]), whole(before["exp_avg_sq"]), rtol=0.1, atol=0)


def loading(folder, ranks):
    model = sharded_model(ranks)
    optimizer = AdamW8bit(model.parameters())
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder / "checkpoint")
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    results = {"saved": summary(model, optimizer)}
    if ranks == 1:
        check_unsharding(model, optimizer)
    train(model, optimizer, range(3, 5))
    return results | {"later": summary(model, optimizer)}


if __name__ == "__main__":
    folder, rank, ranks = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    dist.init_process_group("gloo", init_method=f"file://{folder}/store{ranks}", rank=rank, world_size=ranks)
    torch.save(saving(folder, rank) if ranks == 2 else loading(folder, ranks), folder / f"{rank}of{ranks}.pt")
    dist.barrier()
    dist.destroy_process_group()
