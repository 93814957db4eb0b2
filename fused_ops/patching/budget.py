"""Decides which results a model's checkpoints keep."""

import collections
import dataclasses
import math
import re
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fused_ops import torch_internals
from fused_ops.checks import is_number
from fused_ops.errors import ArgumentError

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+|inf)\s*(?:([KMGT])(i?)B|B)?\s*", re.IGNORECASE)
# What becomes of a dear call's result
KEPT, COMPUTED_AGAIN, NOT_NEEDED, UNSAFE = "kept", "computed again", "not needed", "not safe to keep"


def bytes_in(size: object) -> float:
    """Reads a number of bytes, a size such as "6GiB" or "500 MB", or infinity."""
    if isinstance(size, str) and (found := _SIZE.fullmatch(size)):
        number, prefix, is_binary = found.groups()
        return float(number) * (1024 if is_binary else 1000) ** (" KMGT".index(prefix.upper()) if prefix else 0)
    if isinstance(size, bool) or not is_number(size) or not size >= 0:
        raise ArgumentError(
            f'checkpoint_budget is {size!r}; expected 0 or more bytes, a size such as "6GiB", or infinity'
        )
    return float(size)


@dataclasses.dataclass
class Entry:
    """Describes one result of an attention or a matrix product in one forward. It holds no tensor."""

    kind: str  # "attention" or "product"
    work: int  # in multiplications
    nbytes: int
    fate: str = COMPUTED_AGAIN

    @property
    def worth(self) -> tuple[bool, float]:
        """Attention comes first. Products follow by the work that each of their bytes saves."""
        return self.kind == "attention", self.work / max(self.nbytes, 1)


class Holder:
    """Holds a kept result for as long as its checkpoint lives, unless a dearer one takes its place."""

    def __init__(self, entry: Entry, value: Any, tensors: Sequence[Tensor] = ()) -> None:
        self.entry, self._value, self._tensors = entry, value, tensors
        self._versions = list(map(torch_internals.version_of, tensors))

    def drop(self, fate: str) -> None:
        self.entry.fate, self._value, self._tensors, self._versions = fate, None, (), []

    def intact_value(self) -> Any:
        """Returns what was kept, or None if that has been dropped or any of its tensors written to."""
        if list(map(torch_internals.version_of, self._tensors)) != self._versions:
            self.drop(UNSAFE)
        return self._value


class Budget:
    """Shares its bytes among all of a model's forwards that still wait for their backward.

    It needs no plan: a result is kept if it fits, or if dropping cheaper ones makes it fit.
    """

    def __init__(self, nbytes: float) -> None:
        self.nbytes = nbytes
        self._spent = 0
        self._held: dict[weakref.ref[Holder], Entry] = {}
        self._by_worth = collections.defaultdict[tuple[bool, float], dict[weakref.ref[Holder], None]](dict)
        self._ended: list[weakref.ref[Holder]] = []  # filled by whichever thread frees a holder

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return Budget, (self.nbytes,)

    def _release(self, reference: "weakref.ref[Holder]") -> None:
        if (entry := self._held.pop(reference, None)) is not None:
            self._spent -= entry.nbytes
            del self._by_worth[entry.worth][reference]
            if not self._by_worth[entry.worth]:
                del self._by_worth[entry.worth]

    def _cheapest(self, entry: Entry) -> "list[weakref.ref[Holder]] | None":
        """Returns the holders to drop so that the entry fits, or None if that would drop one as dear."""
        excess, chosen = self._spent + entry.nbytes - self.nbytes, []
        for worth in sorted(self._by_worth) if excess > 0 else ():
            for reference in self._by_worth[worth] if worth < entry.worth else ():
                chosen.append(reference)
                excess -= self._held[reference].nbytes
                if excess <= 0:
                    return chosen
        return chosen if excess <= 0 else None

    def offer(self, holder: Holder) -> None:
        while self._ended:
            self._release(self._ended.pop())
        cheapest = self._cheapest(holder.entry)
        if cheapest is None:
            holder.drop(COMPUTED_AGAIN)
            return
        for reference in cheapest:
            self._release(reference)
            if (cheaper := reference()) is not None:
                cheaper.drop(COMPUTED_AGAIN)
        holder.entry.fate, reference = KEPT, weakref.ref(holder, self._ended.append)
        self._held[reference] = holder.entry
        self._by_worth[holder.entry.worth][reference] = None
        self._spent += holder.entry.nbytes


class Spending(NamedTuple):
    """Says how a budget was spent in a model's latest forward with gradients.

    Attributes:
        budget: The bytes that were allowed.
        kept_bytes: The bytes of the results that were kept.
        kept: How many results were kept, of each kind: `"attention"` and `"product"`.
        not_needed: How many products were not computed again, since no gradient needs their results.
        unsafe: How many results were not safe to keep: code wrote to them, the call wrote to its arguments, or they are
            of a tensor subclass.
        saved_share: The share of the work of products and attention that the recomputation was spared.
    """

    budget: float
    kept_bytes: int
    kept: dict[str, int]
    not_needed: int
    unsafe: int
    saved_share: float

    @staticmethod
    def of(budget: float, entries: Iterable[Entry]) -> "Spending":
        by_fate = collections.defaultdict[str, list[Entry]](list)
        for entry in entries:
            by_fate[entry.fate].append(entry)
        work = {fate: sum(entry.work for entry in own) for fate, own in by_fate.items()}
        return Spending(
            budget=budget,
            kept_bytes=sum(entry.nbytes for entry in by_fate[KEPT]),
            kept=dict(collections.Counter(entry.kind for entry in by_fate[KEPT])),
            not_needed=len(by_fate[NOT_NEEDED]),
            unsafe=len(by_fate[UNSAFE]),
            saved_share=(work.get(KEPT, 0) + work.get(NOT_NEEDED, 0)) / max(sum(work.values()), 1),
        )

    def __str__(self) -> str:
        limit = "no limit" if self.budget == math.inf else f"{self.budget / 2**20:,.1f} MiB"
        counts = f"{self.kept.get('attention', 0)} attentions and {self.kept.get('product', 0)} products"
        text = f"checkpoints kept {counts}, in {self.kept_bytes / 2**20:,.1f} MiB of {limit}"
        text += f"; {self.not_needed} products were not needed; {self.saved_share:.0%} of the recomputation was saved"
        return text + (f"; {self.unsafe} results were not safe to keep, and so computed again" if self.unsafe else "")
