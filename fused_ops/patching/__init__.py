"""`patch`, which hands each block of a model to Dynamo and then to the graph rewriter.

`blocks` finds what to trace, and `switch` wraps each class's `forward`. For each call, `paths` chooses between the
user's code and `tracer`, which drives Dynamo. `guards` watches for the changes that Dynamo misses. `marks` holds what a
patched module remembers, such as the path that each forward took.

Under a budget, `checkpointing` runs a block and recomputes it. `sites` routes each attention and matrix product through
`dear_calls`, which offers the result to `budget`. The recomputation skips the calls whose results were kept.
`attention` works around a fault in the backward of torch's.
"""

from fused_ops.patching import old_pickles

old_pickles.register()
