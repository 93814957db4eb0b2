"""What the compile backends fused, and what they nearly did."""

import collections
import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch.fx import Node

_FRAME = re.compile(r'File "(.+)", line (\d+)')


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

    def __str__(self) -> str:
        lines = []
        for title, expressions in (("fused", self.fused), ("left alone", self.skipped)):
            lines.append(f"{len(expressions)} {title}")
            lines += [f"  {count} x {expression}" for expression, count in collections.Counter(expressions).items()]
        return "\n".join(lines)


_OPEN_REPORTS: dict[int, FusionReport] = {}


@contextlib.contextmanager
def record_fusions() -> Iterator[FusionReport]:
    """Collect what the backends "fused_ops" and "fused_ops_eager" do to the graphs that they compile inside the block.

    Graphs are compiled at a model's first call, so the block must hold that call. It may be made in any thread.

    Yields:
        A report that fills as graphs are compiled. Its `fused` and `skipped` list the expressions that were replaced
        and those that nearly were. Each has an `operator`, a `source` and, if it was skipped, a `reason`. `print` gives
        a summary.
    """
    report = FusionReport()
    _OPEN_REPORTS[id(report)] = report
    try:
        yield report
    finally:
        del _OPEN_REPORTS[id(report)]


def publish(expressions: list[Expression]) -> None:
    for report in list(_OPEN_REPORTS.values()):
        report.fused += [expression for expression in expressions if expression.reason is None]
        report.skipped += [expression for expression in expressions if expression.reason is not None]


def source_of(node: Node) -> str:
    """The innermost line outside torch's own modules."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    places = [f"{file}:{line}" for file, line in frames if "/torch/nn/" not in file]
    return places[-1] if places else "an unknown line"
