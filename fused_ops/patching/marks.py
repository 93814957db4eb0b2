"""What a patched module carries."""

import collections
import warnings
from typing import Any, NamedTuple

import torch

from fused_ops import torch_internals
from fused_ops.patching.budget import Budget, Entry
from fused_ops.rewrite.report import Expression

MARK = "_fused_ops_patched"
_LONGEST_LOG = 64


class Findings(NamedTuple):
    """Holds what was found in one graph, or why there is none."""

    fused: tuple[str, ...] = ()  # the names of operators
    left_alone: tuple[Expression, ...] = ()
    obstacle: str | None = None  # to tracing


class Family:
    """Holds what the marks of one model share. A copy of the model starts with a new one."""

    def __init__(self, name: str, budget: Budget | None = None) -> None:
        self.name, self.budget = name, budget
        self.marks: list[Mark] = []
        self.traces = collections.Counter[object]()  # by the code that was traced
        self.fruitful: set[object] = set()  # the code in which something was fused
        self.retired: set[object] = set()  # the methods that needed too many graphs
        self.is_judged = False

    def __reduce__(self) -> tuple[type, tuple[str, Budget | None]]:
        return Family, (self.name, self.budget)

    def warn_if_nothing_was_fused(self, is_a_second_call: bool) -> None:
        """The first forward is over when every module has run, or when one runs again."""
        if any(findings.fused for mark in self.marks for findings in mark.findings):
            self.is_judged = True
        elif is_a_second_call or all(mark.has_run or mark.obstacle for mark in self.marks):
            self.is_judged = True
            reasons = dict.fromkeys(
                mark.why_nothing_was_fused() for mark in self.marks if mark.has_run or mark.obstacle
            )
            warnings.warn(f"fused_ops.patch fused nothing in {self.name}: {'; '.join(reasons)}", stacklevel=2)


class _Choice(NamedTuple):
    since: int  # autograd's number for the first node that a forward made on this path
    path: Any


class PathLog:
    """Remembers which path each forward of a method took, so that a checkpoint's recomputation takes the same.

    Autograd numbers its nodes in the order that it makes them. So the node whose backward asks for a recomputation
    says which forward is meant.
    """

    ANY = object()  # a forward with no graph, as in a reentrant checkpoint, binds no recomputation

    def __init__(self) -> None:
        self._choices = collections.deque[_Choice](maxlen=_LONGEST_LOG)

    def note(self, path: Any) -> None:
        choice = _Choice(torch_internals.next_node_number(), path)
        if not torch.is_grad_enabled():
            choice = _Choice(choice.since - 1, self.ANY)
        if not self._choices or self._choices[-1].path != choice.path:
            self._choices.append(choice)
        elif choice.since < self._choices[-1].since:  # each thread counts from zero
            self._choices[-1] = choice

    def note_the_end(self) -> None:
        """Says that later forwards run as the user wrote them."""
        self._choices.append(_Choice(torch_internals.next_node_number(), None))

    def path_before(self, node: Any) -> Any:
        """Returns None for a forward that ran while the module was not patched."""
        number = torch_internals.node_number(node)
        for choice in reversed(self._choices):
            if choice.since <= number:
                return choice.path
        return self.ANY if len(self._choices) == _LONGEST_LOG else None


class Mark:
    """Marks a patched module, and collects what its calls found. It refers to no module, so copies may share it."""

    def __init__(self, kind: type, family: Family, inner_kinds: tuple[type, ...] = (), is_a_block: bool = True) -> None:
        self.kind, self.family = kind, family
        self.inner_kinds = inner_kinds  # of its modules that checkpoint their own methods, and so share this mark
        self.is_a_block = is_a_block  # and so checkpointed, if there is a budget
        self.entries: list[Entry] = []  # of its latest checkpoint
        self.obstacle: str | None = None  # that is known before the module runs
        self.has_run = False
        self.findings: dict[Findings, None] = {}  # in the order that they came
        self.hooked: list[str] = []  # the names of its modules that ran as they are
        self.logs = collections.defaultdict[object, PathLog](PathLog)  # by method
        family.marks.append(self)

    @property
    def fused(self) -> list[str]:
        return list(dict.fromkeys(name for findings in self.findings for name in findings.fused))

    def why_nothing_was_fused(self) -> str:
        if not self.has_run:
            return str(self.obstacle)
        reasons = [findings.obstacle for findings in self.findings if findings.obstacle]
        reasons += [str(one) for findings in self.findings for one in findings.left_alone]
        return "; ".join(list(dict.fromkeys(reasons))[:3]) if reasons else "it has nothing that the operators compute"
