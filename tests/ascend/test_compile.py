"""The torch of Ascend's stack traces less of Python than the newest does."""

import pytest
import torch
from support import randn, tensor

import fused_ops
from fused_ops import aclnn

PROGRAMS = {
    "norm": lambda x, y, z: fused_ops.gated_residual_ada_layer_norm(x, y, z[:, 0], z[:, 1], z[:, 2]),
    "lists": lambda x, y, z: (fused_ops.foreach_lerp_([x], [y], 0.25), fused_ops.foreach_norm([x, z])),
    "adamw": lambda x, y, z: fused_ops.adamw_step_([x], [y], [z], [y * y], [tensor(1.0)], lr=0.1),
    "aclnn norm": lambda x, y, z: aclnn.ada_layer_norm_v2(x, y[:, 0], y[:, 1], out=z),
    "aclnn modulate": lambda x, y, z: aclnn.modulate(x, y[:, 0], out=z),
    "aclnn lists": lambda x, y, z: aclnn.foreach_addcmul_scalar_list([x], [y], [y], tensor([2]), out=[z]),
    "aclnn adamw": lambda x, y, z: aclnn.apply_adam_w_v2(
        x, z, y * y, y * y + 1, y, tensor(1.0), 0.1, 0.9, 0.99, 0.1, 1e-8, True, False
    ),
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS.keys())
def test_compiles_to_one_graph(program):
    ours = [randn(2, 3, 8) for _ in range(3)]
    theirs = [value.clone() for value in ours]
    results = torch.compile(program, fullgraph=True, backend="aot_eager")(*ours)
    torch.testing.assert_close((results, ours), (program(*theirs), theirs), rtol=0, atol=0)
