"""The graph rewriter, and its two compile backends."""
