"""One rank of test_graph_distributed.py: graph_distributed_run.py FOLDER RANK."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from graph_models import count_norms, make_inputs, make_model
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fused_ops

RANKS = 2


def seeded_model():
    torch.manual_seed(0)
    return make_model("rms").cpu()


def train(model, rank=0, ranks=1):
    """Takes two steps on this rank's share of each batch. Returns the parameters, and how many fused norms ran."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with fused_ops.record_launches() as launches:
        for step in range(2):
            torch.manual_seed(step)
            batch = {name: value.cpu().chunk(ranks)[rank] for name, value in make_inputs(batch=4).items()}
            model(**batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    parameters = [param.full_tensor() if hasattr(param, "full_tensor") else param for param in model.parameters()]
    norms = count_norms(launch.kernel.removesuffix("_forward") for launch in launches)
    return {"parameters": [param.detach() for param in parameters], "norms": norms}


def with_ddp(backend):
    # Buckets so small that Dynamo cuts the graph between them, and hands the backend each piece.
    dist._DEFAULT_FIRST_BUCKET_BYTES = 1024
    return torch.compile(DistributedDataParallel(seeded_model(), bucket_cap_mb=0.02), backend=backend)


def with_fsdp(backend):
    model, mesh = seeded_model(), dist.init_device_mesh("cpu", (RANKS,))
    for block in model.blocks:
        block.compile(backend=backend)
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    results = {}
    for backend in ("fused_ops_eager", "fused_ops"):
        for wrap in (with_ddp, with_fsdp):
            torch.compiler.reset()
            results[backend, wrap.__name__] = train(wrap(backend), rank, RANKS)
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
