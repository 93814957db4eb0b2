"""What a block costs in the usual fine-tune: float32 adapters on frozen weights, bfloat16 autocast and checkpointing.

These are counts, not speeds. The width, the tokens and the rank are an eighth of FLUX.1's, so each count in streams
is that of the real block.
"""

import functools
import math
from typing import NamedTuple

import pytest
import torch
from fused_ops_autotune.benchmarking import models
from test_block_traffic import BLOCKS, Sizes, stored_bytes
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import fused_ops

SIZES, RANK = Sizes(heads=3, image=512, text=64), 2
STREAM = 2 * SIZES.tokens * SIZES.width
MOST_STREAMS, MOST_ON_FLOAT8 = 190, 265
pytestmark = pytest.mark.usefixtures("quick_products")


class Counter(TorchDispatchMode):
    """The adapters' thin products count as bytes moved, and the large products as work."""

    def __init__(self):
        super().__init__()
        self.moved, self.work, self.attentions, self.storages = 0, 0, 0, {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if name.startswith("_linear_"):  # it is made of torch's calls, which are what counts
            with self:
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs or {})
        result = op(*args, **kwargs or {})
        if op.is_view or name == "_unsafe_view":
            return result
        for leaf in filter(torch.is_tensor, tree_leaves(result)):
            self.storages[StorageWeakRef(leaf.untyped_storage())] = leaf.untyped_storage().nbytes()
        if name.startswith("_scaled_dot_product"):
            self.attentions += "backward" not in name
        elif name in ("mm", "addmm", "addmm_") and min(*args[-2].shape, *args[-1].shape) > 4 * RANK:
            self.work += args[-2].numel() * args[-1].shape[1]
        elif "empty" not in name:
            read = args[1:] if name == "copy_" or "zeros" in name else (args, kwargs)
            self.moved += sum(map(stored_bytes, filter(torch.is_tensor, tree_leaves((read, result)))))
        return result


class Costs(NamedTuple):
    moved: float  # streams, outside the large products and attention
    forwards: float  # the large products' work in a step, over that of a forward
    attentions: int
    held: float  # streams that forward leaves for backward, beside its result


def costs(block, inputs, is_checkpointed=True):
    run = functools.partial(checkpoint, block, use_reentrant=False) if is_checkpointed else block
    leaves = [leaf for leaf in tree_leaves((inputs, list(block.parameters()))) if getattr(leaf, "requires_grad", False)]
    with Counter() as counter:
        with torch.autocast("cpu", torch.bfloat16):
            outputs = tree_leaves(run(**inputs))
        forward = counter.work
        held = sum(nbytes for storage, nbytes in counter.storages.items() if not storage.expired())
        torch.autograd.grad(outputs, leaves, [output.detach() for output in outputs], allow_unused=True)
    return Costs(counter.moved / STREAM, counter.work / forward, counter.attentions, held / STREAM - 1)


def adapted(name, is_float8=False):
    """Only the streams have a gradient, since nothing that leads to the modulation is trained."""
    block, inputs = BLOCKS[name](SIZES)
    for key in inputs.keys() & {"temb", "temb_mod", "adaln_input"}:
        inputs[key] = inputs[key].detach()
    models.adapt(block.bfloat16().requires_grad_(False), RANK, is_float8)
    return block, inputs


@pytest.mark.parametrize("is_float8", [False, True], ids=["dense", "float8"])
@pytest.mark.parametrize("name", BLOCKS)
def test_streams_moved_and_held(name, is_float8, report):
    block, inputs = adapted(name, is_float8)
    fused_ops.patch(block)
    moved, most = costs(block, inputs).moved, MOST_ON_FLOAT8 if is_float8 else MOST_STREAMS
    report(f"streams of a {name} block with adapters{' on float8 weights' * is_float8}", moved, f"at most {most}")
    assert moved <= most
    if name == "flux1 double":
        held = costs(block, inputs, is_checkpointed=False).held
        report(f"streams that it holds with no checkpoint{', on float8 weights' * is_float8}", held, "at most 18")
        assert held <= 18


def test_what_a_budget_buys(report):
    block, inputs = adapted("flux1 double")
    found = {}
    for streams in (0, 1 + 1 / 64, math.inf):  # attention's statistics are a 64th of its result
        fused_ops.patch(block, checkpoint_budget=streams * STREAM)
        found[streams] = costs(block, inputs)
        assert found[streams].held <= min(streams, 10)
    nothing, attention, everything = found.values()
    report("forwards of the large products at a budget of 0", nothing.forwards, "2.67")
    report("streams held with no limit", everything.held, "at most 10")
    assert (round(nothing.forwards, 2), attention.attentions, everything.forwards) == (2.67, 1, 2)
