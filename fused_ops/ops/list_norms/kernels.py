"""The norms of a list of tensors: each chunk's sum of squares first, and then a launch that adds those up."""


import triton
import triton.language as tl

from fused_ops.kernels import walk
from fused_ops.kernels.rounding import narrow
from fused_ops.kernels.sums import add_up
from fused_ops.ops.list_norms.squares import NORM_INDEX

_NORM_INDEX = tl.constexpr(NORM_INDEX)


@triton.jit(do_not_specialize=["entries", "search_steps", "chunks", "first"])
def chunk_squares(
    manifest, partials, grad_scale, entries, search_steps, chunks, first,
    GRADS: tl.constexpr,
    LISTS: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr, PATHS: tl.constexpr, EVICT: tl.constexpr,
):
    """Writes one number a chunk, from `partials[first]` on."""
    for chunk in range(tl.program_id(0), chunks, tl.num_programs(0)):
        entry, start, count = walk.locate(manifest, entries, search_steps, chunk, LISTS, CHUNK)
        if grad_scale is not None:
            unscale = 1.0 / tl.load(grad_scale)
        total = tl.full((), 0.0, tl.float32)
        for path in tl.static_range(PATHS):
            begin, end, block = walk.span(entry, count, path, PATHS, BLOCK)
            grads = walk.address(entry, 0, GRADS, start, path)
            squares = tl.zeros(block.shape, tl.float32)
            for offset in range(begin, end, block.shape[0]):
                grad = walk.load(grads, offset + block, end, EVICT)
                if grad_scale is not None:
                    grad *= unscale
                squares += grad * grad
            total += tl.sum(squares, 0)
        tl.store(partials + first + chunk, total)


@triton.jit(do_not_specialize=["count"])
def total_squares(partials, total, norm, clip_factor, count, max_norm, BLOCK: tl.constexpr):
    """`norm` and `clip_factor` are given together, or not at all."""
    squares = add_up(partials, count, 1.0, BLOCK)
    tl.store(total, squares)
    if norm is not None:
        root = tl.sqrt(squares)
        ratio = max_norm / (root + 1e-6)
        tl.store(norm, narrow(root, norm.dtype.element_ty))
        tl.store(clip_factor, tl.where(ratio > 1.0, 1.0, ratio))  # so that NaN stays, as in torch


@triton.jit(do_not_specialize=["entries"])
def tensor_norms(manifest, partials, norms, entries, LISTS: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr):
    for index in range(tl.program_id(0), entries, tl.num_programs(0)):
        entry = walk.entry_at(manifest, entries, index, LISTS)
        first, count = walk.chunks_of(manifest, entry, index, CHUNK)
        tl.store(norms + walk.tag(entry, _NORM_INDEX), tl.sqrt(add_up(partials + first, count, 1.0, BLOCK)))
