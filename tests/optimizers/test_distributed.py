"""Real gloo processes on loopback, against a single process."""

from concurrent.futures import ThreadPoolExecutor

import distributed_run as run
import guards_run
import low_memory_run
import pytest
import torch
from eight_bit import moments
from support import python

import fused_ops


def launch(folder, ranks, script=run, backend="interpreter"):
    environment = {"GLOO_SOCKET_IFNAME": "lo", "FUSED_OPS_BACKEND": backend, "CUDA_VISIBLE_DEVICES": ""}
    with ThreadPoolExecutor(ranks) as threads:
        list(threads.map(lambda rank: python(script.__file__, folder, rank, ranks, **environment), range(ranks)))
    return [torch.load(folder / f"{rank}of{ranks}.pt") for rank in range(ranks)]


@pytest.mark.integration
def test_ddp_fsdp_and_distributed_checkpoints(tmp_path):
    first, second = launch(tmp_path, 2)
    assert first.pop("shards") == [[3, 8], [4, 5], [1, 8]]
    assert second.pop("shards") == [[2, 8], [4, 5], [0, 8]]
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["mixed norm"] == 3
    torch.testing.assert_close(first["clipped"], [torch.tensor(48**0.5), *torch.full((4, 3), 0.5)])
    torch.testing.assert_close(
        first["clipped fsdp"], run.clipped_model(run.make_model(), torch.nn.utils.clip_grad_norm_)
    )
    torch.testing.assert_close(first["rounded"], run.rounded_step(run.make_model(torch.bfloat16)), rtol=0, atol=0)
    torch.testing.assert_close(first["by tensor"], run.clipped_by_tensor(run.make_model()))

    model = run.make_model()
    optimizer = fused_ops.optim.AdamW(model.parameters(), **run.OPTIONS)
    run.train(model, optimizer, range(3))
    for name in ("ddp torch.float32", "fsdp"):
        torch.testing.assert_close(first[name], run.summary(model, optimizer))
    torch.testing.assert_close(first["outputs"], run.outputs_around_swap(model, optimizer))

    (resumed,) = launch(tmp_path, 1)
    run.train(model, optimizer, range(3, 5))
    torch.testing.assert_close(resumed["resumed"], run.summary(model, optimizer))
    assert resumed["seed"] == 7
    assert abs(resumed["average"] - 5) < 1e-4


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_8_bit_moments_and_stepping_in_backward_under_fsdp(tmp_path):
    first, _ = launch(tmp_path, 2, low_memory_run, "cpu")
    model = low_memory_run.make_model()
    optimizer = fused_ops.optim.AdamW8bit(model.parameters(), lr=0.01, seed=7)
    low_memory_run.train(model, optimizer, range(3))
    torch.testing.assert_close(first["saved"], low_memory_run.summary(model, optimizer), rtol=0, atol=0)
    assert first["bytes"] < 2.2
    for place in range(0, len(first["saved"]), 2):
        saved, again = (moments(first[key][place] | {"block_order": 12}) for key in ("saved", "coded again"))
        torch.testing.assert_close(first["floats"][place], saved[0].float())
        torch.testing.assert_close(again[1], saved[1], rtol=0.05, atol=0)
    torch.testing.assert_close(first["fused"], first["plain"], rtol=0, atol=0)

    expected = {key: first[key] for key in ("saved", "later")}
    torch.testing.assert_close(low_memory_run.resumed(low_memory_run.make_model(), tmp_path), expected, rtol=0, atol=0)
    for ranks in (1, 3):
        torch.testing.assert_close(launch(tmp_path, ranks, low_memory_run, "cpu")[0], expected, rtol=0, atol=0)
    # A shard of columns has other random bits, so its codes may round the other way.
    torch.testing.assert_close(first["by columns"]["saved"], first["saved"], rtol=0, atol=0)
    for got, later in zip(first["by columns"]["later"], first["later"], strict=True):
        assert (got["param"] - later["param"]).abs().mean() < 0.02 * 0.01


@pytest.mark.integration
@pytest.mark.parametrize("ranks", [1, 2])
def test_guards_and_collectives(ranks, tmp_path):
    """Each rank makes its own assertions, and reports the checks that it ran."""
    checks = [check.__name__ for check in guards_run.CHECKS[ranks]]
    assert launch(tmp_path, ranks, guards_run, "cpu") == [checks] * ranks
