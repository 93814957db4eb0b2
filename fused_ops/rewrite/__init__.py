"""The graph rewriter, which finds our operators in what Dynamo captures, and its two compile backends.

It works on a graph in this order:

1. It tidies the graph's casts, reshapes and sizes.
2. `linears` replaces the layers that `adapters` and `coded_weights` recognise.
3. `modulations`, `heads` and `activations` propose ways to read a node as an operator. Rotations are not matched by
   their spelling: `lanes` works out what the code does to each element.
4. `obstacles` has every reason to refuse a proposal. `effects` and `escapes` tell it about writes and outputs.
5. `selection` chooses among the rest. `editing` and `calls` edit the graph, and `layouts` keeps the strides.

To add a spelling, add two cases to tests/models/test_graph_patterns.py or test_graph_attention.py: one that matches,
and the nearest one that must not. Matching must add no guard on a length, so compare sizes with `nodes.same_size`.
Only a head's size or a width may be fixed, with `nodes.fix`.
"""
