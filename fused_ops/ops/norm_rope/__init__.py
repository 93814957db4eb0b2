"""The norm of q or k, the join of two streams, and the rotary embedding."""
