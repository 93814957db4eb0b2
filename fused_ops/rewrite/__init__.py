"""The graph rewriter, which finds our operators in what Dynamo captures, and its two compile backends."""
