"""What sets the three ways into the rewriter apart."""

from typing import NamedTuple


class RewriteOptions(NamedTuple):
    with_inductor: bool = False
    may_fix_widths: bool = True  # by a guard on a last size that Dynamo left dynamic
    # The sizes of a patched block's parameters. A dynamic last size that is none of them is taken for a length.
    widths: frozenset[int] | None = None
