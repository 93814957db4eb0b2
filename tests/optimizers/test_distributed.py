"""Real gloo processes on loopback, against a single process."""

from concurrent.futures import ThreadPoolExecutor

import distributed_run as run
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
def test_8_bit_moments_and_stepping_in_backward_under_fsdp(tmp_path):
    first, _ = launch(tmp_path, 2, low_memory_run, "cpu")
    weights = first["saved"][::2]
    assert ["exp_avg_codes" in state for state in weights] == [True, False, True, True]
    torch.testing.assert_close(first["floats"], moments(weights[0] | {"block_order": 12})[0].float())
    torch.testing.assert_close(first["fused"], first["plain"], rtol=0, atol=0)
    message, states = first["ddp"]
    assert "before it has been reduced" in message
    assert states == 0

    for ranks in (1, 3):
        resumed = launch(tmp_path, ranks, low_memory_run, "cpu")[0]
        torch.testing.assert_close(resumed, {key: first[key] for key in ("saved", "later")}, rtol=0, atol=0)
