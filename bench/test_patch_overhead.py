"""What tracing costs: a FLUX's first call, and the host time of a later one, on inputs so small that it is all."""

import copy
import json
import subprocess
import sys
import time

import pytest
import torch

import fused_ops

diffusers = pytest.importorskip("diffusers")


def tiny_flux():
    """Returns a step's forward and backward on each of two models. They have as many blocks as FLUX.1."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6), "in_channels": 4}
    model = diffusers.FluxTransformer2DModel(**sizes, joint_attention_dim=8, pooled_projection_dim=8)
    inputs = {"hidden_states": torch.randn(1, 9, 4), "encoder_hidden_states": torch.randn(1, 5, 8)}
    inputs |= {"pooled_projections": torch.randn(1, 8), "timestep": torch.rand(1)}
    inputs |= {"img_ids": torch.rand(9, 3), "txt_ids": torch.rand(5, 3)}
    fused_ops.patch(twin := copy.deepcopy(model))
    return [lambda one=one: one(**inputs).sample.sum().backward() for one in (model, twin)]


def seconds(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def measure():
    eager, patched = tiny_flux()
    with fused_ops.record_fusions() as traced:
        first = seconds(patched) - seconds(eager)
    ratios = sorted(seconds(patched) / seconds(eager) for _ in range(15))
    return {"first": first, "later": ratios[len(ratios) // 2], "graphs": traced.graphs}


def test_a_patched_flux(report):
    """It runs in a new process, which has traced nothing. This one builds the kernels first."""
    tiny_flux()[1]()
    figures = json.loads(subprocess.run([sys.executable, __file__], capture_output=True, check=True).stdout)
    report("seconds that patch adds to a FLUX's first step", figures["first"], "at most 10")
    report("host time of a later step, over eager's", figures["later"], "at most 1")
    assert figures["graphs"] <= 5  # for 57 blocks


if __name__ == "__main__":
    print(json.dumps(measure()))
