"""What `patch` returns."""

import collections
import dataclasses

ADVICE = 'torch.compile(model, backend="fused_ops") finds the operators in any model, with no need of patch.'


@dataclasses.dataclass
class PatchReport:
    patched: list[str]  # module names
    skipped: dict[str, str]  # module name -> why it runs as before
    blocks: list[str] = dataclasses.field(default_factory=list)  # every transformer block, fused or not
    fused: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # a patched module's name -> what is fused

    @property
    def unfused_blocks(self) -> list[str]:
        """`skipped` has the reason for each."""
        return [name for name in self.blocks if name in self.skipped]

    def __str__(self) -> str:
        fused = len(self.blocks) - len(self.unfused_blocks)
        lines = [
            f"{fused} of {len(self.blocks)} transformer blocks fused; "
            f"{len(self.patched)} modules patched, {len(self.skipped)} left alone"
        ]
        kinds = collections.Counter("; ".join(self.fused[name]) for name in self.blocks if name in self.fused)
        lines += [f"  {count} x {what}" for what, count in kinds.items()]
        lines += [f"  {name or '(the model)'}: {reason}" for name, reason in self.skipped.items()]
        if self.unfused_blocks or not self.patched:
            lines.append(ADVICE)
        return "\n".join(lines)
