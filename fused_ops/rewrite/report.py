"""What the compile backends fused, and what they nearly did."""

import collections
import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch.fx import Node

from fused_ops import torch_internals

_FRAME = re.compile(r'File "(.+)", line (\d+)')
AFTER_A_BREAK = (
    "Dynamo ran some code eagerly, where nothing can be fused. The usual cause is a graph break inside a checkpointed "
    "block or a loop, which loses all of that block or loop. Compile with fullgraph=True to find it, or call "
    "fused_ops.patch on the model, which fuses all around it."
)
_NO_GRAPH = (
    "No graph reached the backends. Either the code was compiled earlier, or Dynamo ran it eagerly, as it does after a "
    "graph break inside a checkpointed block."
)


@dataclass(frozen=True)
class Expression:
    operator: str  # the public function that it became, or nearly did
    source: str  # file:line
    reason: str | None = None  # why it was left as it was

    def __str__(self) -> str:
        place = f"{self.operator} at {self.source}"
        return place if self.reason is None else f"{place}: {self.reason}"


@dataclass
class FusionReport:
    fused: list[Expression] = field(default_factory=list)
    skipped: list[Expression] = field(default_factory=list)
    graphs: int = 0  # that reached the backends
    graph_breaks: int = 0  # known once the block has ended

    def __str__(self) -> str:
        lines = []
        for title, expressions in (("fused", self.fused), ("left alone", self.skipped)):
            lines.append(f"{len(expressions)} {title}")
            lines += [f"  {count} x {expression}" for expression, count in collections.Counter(expressions).items()]
        if self.graph_breaks:
            lines.append(AFTER_A_BREAK)
        elif not self.graphs:
            lines.append(_NO_GRAPH)
        return "\n".join(lines)


_OPEN_REPORTS: dict[int, FusionReport] = {}


@contextlib.contextmanager
def record_fusions() -> Iterator[FusionReport]:
    """Collect what the backends "fused_ops" and "fused_ops_eager" do to the graphs that they compile inside the block.

    Graphs are compiled at a model's first call, so the block must hold that call. It may be made in any thread.

    Yields:
        A report that fills as graphs are compiled. Its `fused` and `skipped` list the expressions that were replaced
        and those that nearly were. Each has an `operator`, a `source` and, if it was skipped, a `reason`. `print` gives
        a summary. After the block, it also says if Dynamo ran code eagerly, which `graph_breaks` counts.
    """
    report, earlier_breaks = FusionReport(), torch_internals.graph_breaks_so_far()
    _OPEN_REPORTS[id(report)] = report
    try:
        yield report
    finally:
        del _OPEN_REPORTS[id(report)]
        report.graph_breaks = max(0, torch_internals.graph_breaks_so_far() - earlier_breaks)


def publish(expressions: list[Expression]) -> None:
    for report in list(_OPEN_REPORTS.values()):
        report.graphs += 1
        report.fused += [expression for expression in expressions if expression.reason is None]
        report.skipped += [expression for expression in expressions if expression.reason is not None]


def source_of(node: Node) -> str:
    """Returns the innermost line outside torch's own modules."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    places = [f"{file}:{line}" for file, line in frames if "/torch/nn/" not in file]
    return places[-1] if places else "an unknown line"
