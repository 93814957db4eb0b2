"""`patch`, which hands each block of a model to Dynamo and then to the graph rewriter."""

from fused_ops.patching import old_pickles

old_pickles.register()
