"""What `patch` returns."""

import collections
import dataclasses

from fused_ops.patching.blocks import joined
from fused_ops.patching.budget import Spending
from fused_ops.patching.marks import Mark
from fused_ops.rewrite.report import Expression

_HAS_HOOKS = "it has hooks"


@dataclasses.dataclass
class PatchReport:
    """Says what `patch` has done so far. It fills as the modules first run.

    Attributes:
        blocks: The names of all transformer blocks, fused or not.
    """

    blocks: list[str]
    _marks: dict[str, Mark]  # by the names of their modules

    @property
    def patched(self) -> list[str]:
        """Lists the names of the modules that are traced when they run."""
        return [name for name, mark in self._marks.items() if mark.has_run or not mark.obstacle]

    @property
    def fused(self) -> dict[str, list[str]]:
        """Gives the operators that each module has run on."""
        return {name: mark.fused for name, mark in self._marks.items() if mark.fused}

    @property
    def skipped(self) -> dict[str, str]:
        """Gives the reason for each module that runs as it was written."""
        reasons = {}
        for name, mark in self._marks.items():
            if not mark.fused and (mark.has_run or mark.obstacle):
                reasons[name] = mark.why_nothing_was_fused()
            reasons |= {joined(name, inner): _HAS_HOOKS for inner in mark.hooked}
        return reasons

    @property
    def unfused_blocks(self) -> list[str]:
        """Lists the blocks that `skipped` has a reason for."""
        skipped = self.skipped
        return [name for name in self.blocks if name in skipped]

    @property
    def left_alone(self) -> list[Expression]:
        """Lists the graph breaks, and the expressions that were nearly fused. Each has a `source` and a `reason`."""
        found = [findings for mark in self._marks.values() for findings in mark.findings]
        return list(dict.fromkeys(expression for findings in found for expression in findings.left_alone))

    @property
    def checkpoints(self) -> Spending | None:
        """Says how `checkpoint_budget` was spent in the latest forward with gradients. It is None with no budget."""
        budgets = {mark.family.budget for mark in self._marks.values()}
        sizes = [budget.nbytes for budget in budgets if budget is not None]
        entries = [entry for mark in self._marks.values() for entry in mark.entries]
        return Spending.of(sum(sizes), entries) if sizes else None

    def __str__(self) -> str:
        fused, skipped = self.fused, self.skipped
        waiting = [name for name in self.blocks if name not in fused and name not in skipped]
        title = f"{sum(name in fused for name in self.blocks)} of {len(self.blocks)} transformer blocks fused"
        lines = [title + (f"; {len(waiting)} yet to run" if waiting else "")]
        kinds = [f"{self._marks[name].kind.__name__}: {', '.join(operators)}" for name, operators in fused.items()]
        lines += [f"  {count} x {kind}" for kind, count in collections.Counter(kinds).items()]
        for reason, count in collections.Counter(skipped.values()).items():
            first = next(name for name in skipped if skipped[name] == reason) or "the model"
            lines.append(f"  not fused: {first}{f' and {count - 1} more' if count > 1 else ''}: {reason}")
        lines += [f"  {self.checkpoints}"] if self.checkpoints else []
        lines += [f"  left alone: {expression}" for expression in self.left_alone]
        # A module may have run both ways.
        late = [one.obstacle for name in fused for one in self._marks[name].findings if one.obstacle]
        lines += [f"  in some calls: {obstacle}" for obstacle in dict.fromkeys(late)]
        return "\n".join(lines)
