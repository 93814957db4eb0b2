"""One rank of the tests of 8-bit moments and `step_in_backward`: low_memory_run.py FOLDER RANK WORLD_SIZE."""

import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from distributed_run import whole
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from fused_ops import ArgumentError
from fused_ops.optim import AdamW8bit


def make_model():
    """It has rows of whole blocks, shared unevenly; shorter rows, whose shards may cut blocks; and an empty shard."""
    torch.manual_seed(0)
    sizes = [(128, 37), (37, 256), (256, 64), (64, 65), (65, 4096), (4096, 1)]
    return torch.nn.Sequential(*(torch.nn.Linear(*size) for size in sizes))


def sharded_model(ranks):
    model, mesh = make_model(), dist.init_device_mesh("cpu", (ranks,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def model_by_columns(ranks):
    """Shards as tensor parallelism does for a layer's second half."""
    model, mesh = make_model(), dist.init_device_mesh("cpu", (ranks,))
    for layer in model:
        for name, placement in [("weight", dist.tensor.Shard(1)), ("bias", dist.tensor.Replicate())]:
            spread = dist.tensor.distribute_tensor(getattr(layer, name).detach(), mesh, [placement])
            setattr(layer, name, torch.nn.Parameter(spread))
    return model


def placed_like(grad, param):
    if not hasattr(param, "device_mesh"):
        return grad
    return dist.tensor.distribute_tensor(grad, param.device_mesh, param.placements, src_data_rank=None)


def train(model, optimizer, steps):
    """Trains on gradients that are the same bits for any number of ranks."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in model.parameters():
            param.grad = placed_like(torch.randn(param.shape, generator=generator), param)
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
            warnings.filterwarnings("error", message=".*saves little memory")
            with optimizer.step_in_backward(bucket_bytes=0):
                loss.backward()
                assert all(optimizer.state[param]["step"] == step + 1 for param in model.parameters())
                with pytest.raises(ArgumentError, match="inside step_in_backward"):
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return summary(model, optimizer)


def bytes_a_parameter(model, optimizer):
    """Returns the bytes for each parameter on this rank."""
    state = [value for one in optimizer.state.values() for value in one.values() if hasattr(value, "device_mesh")]
    return sum(value.to_local().nbytes for value in state) / sum(p.to_local().numel() for p in model.parameters())


def saving(folder, rank):
    model = sharded_model(2)
    optimizer = AdamW8bit(model.parameters(), lr=0.01, seed=7)
    train(model, optimizer, range(3))
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder / "checkpoint")
    results = {"saved": summary(model, optimizer), "bytes": bytes_a_parameter(model, optimizer)}
    floats = optimizer.float_state_dict()
    results["floats"] = [whole(state["exp_avg"]) for state in floats["state"].values()]
    coded_again = AdamW8bit(model.parameters())
    coded_again.load_state_dict(floats)
    results["coded again"] = summary(model, coded_again)
    train(model, optimizer, range(3, 5))
    results["later"] = summary(model, optimizer)
    results["by columns"] = resumed(model_by_columns(2), folder)
    return results | {"plain": after_backwards(rank, False), "fused": after_backwards(rank, True)}


def resumed(model, folder):
    optimizer = AdamW8bit(model.parameters())
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder / "checkpoint")
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    results = {"saved": summary(model, optimizer)}
    train(model, optimizer, range(3, 5))
    return results | {"later": summary(model, optimizer)}


if __name__ == "__main__":
    folder, rank, ranks = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    dist.init_process_group("gloo", init_method=f"file://{folder}/store{ranks}", rank=rank, world_size=ranks)
    torch.save(
        saving(folder, rank) if ranks == 2 else resumed(sharded_model(ranks), folder), folder / f"{rank}of{ranks}.pt"
    )
    dist.barrier()
    dist.destroy_process_group()
