"""Cases of every update rule but Adam's, which has more public functions and its own trials.

The operands say which lists there are. The options are "stochastic", "tensor-clip", "channels-last", and "full",
which adds the rule's optional state and turns on its switches, but for a warm-up. Each rule's oracle is in
`rule_oracles`.
"""

import functools
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from fused_ops_autotune.cases import accuracy
from fused_ops_autotune.cases.base import Case, ListTrial, Peers, Shapes
from fused_ops_autotune.cases.rule_oracles import ORACLES
from fused_ops_autotune.cases.sampling import sample_of
from torch import Tensor

import fused_ops
from fused_ops.checks import dtype_name
from fused_ops.optim.adafactor.configs import THIN_UPDATE, THIN_XS, THIN_YS
from fused_ops.optim.adam.rule import ADAM, ONERT_ADAM
from fused_ops.optim.base import FusedOptimizer
from fused_ops.optim.configs import COUNT_STEPS
from fused_ops.optim.groups import Scheduled, group_of
from fused_ops.optim.rule import RULES, Formula, State, Step
from fused_ops.optim.step import take_step
from fused_ops.runtime.specs import AnyKernel

RULE_OPS = tuple(name for name, rule in RULES.items() if rule not in (ADAM, ONERT_ADAM))
SWITCHES = ("stochastic", "nearest")  # that a shapes file may have
NARROW_STACK = (3, 150, 12)  # of matrices that are thin on every backend
_SHARED = {"lr": 1e-2, "weight_decay": 0.1, "ema_decay": 0.99}
_MAX_TENSOR_NORM = 1.0
_STEP = 9
_LEFT_OFF = ("warmup_init",)  # a step in the warm-up is so small that a wrong one would meet the standard
_NUDGE = 1e-5  # of a gradient: far above float32's error
_Entry = dict[str, Tensor]  # one parameter's tensors, by the names of their lists


def rule_case(op: str, workload: str, shapes: Shapes, dtype: str, *options: str) -> Case:
    """It has the optimizers' default rounding and state. The options "ema" and "kahan" add their state too."""
    operands = {"params": dtype, "grads": dtype}
    for state in RULES[op].state:
        if state.shape_for is None and (state.is_wanted is None or "full" in options):
            operands[state.list_name] = "float32" if dtype == "float16" else dtype
    operands |= {"emas": "float32"} if "ema" in options else {}
    operands |= {"compensations": "bfloat16"} if "kahan" in options else {}
    rounding = ("stochastic",) if dtype == "bfloat16" else ()
    return Case(op, workload, tuple(map(tuple, shapes)), tuple(operands.items()), (*rounding, *options))


def rule_variants(workload: str, shapes: Shapes) -> list[Case]:
    """Returns every rule in every dtype, and with every option at least once."""
    variants = [("float32", "full", "ema", "tensor-clip"), ("float16",), ("bfloat16",), ("bfloat16", "full", "kahan")]
    return [rule_case(op, workload, shapes, *variant) for op in RULE_OPS for variant in variants]


def recorded_dtypes(op: str, operands: Mapping[str, object]) -> dict[str, tuple[str, ...]]:
    """Returns those of the elementwise lists that the call must have, and of the optional ones that it has."""
    shaped = {state.list_name for state in RULES[op].state if state.shape_for is not None}
    roles = [role for role in RULES[op].roles if role.is_elementwise and role.name not in shaped]
    return {
        role.name: tuple(map(dtype_name, role.dtypes)) for role in roles if role.name in operands or not role.optional
    }


def _transformers_adafactor(params: list[Tensor]) -> torch.optim.Optimizer:
    from transformers.optimization import Adafactor

    return Adafactor(params, _SHARED["lr"], weight_decay=0.1, scale_parameter=False, relative_step=False)


# Rule -> package -> its optimizer
_PACKAGE_PEERS = {"adafactor": {"transformers": _transformers_adafactor}}


class RuleTrial(ListTrial):
    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.rule = RULES[case.op]
        self.entries = [self._entry(torch.Size(shape)) for shape in case.shapes]
        self.bytes_held = sum(tensor.nbytes for entry in self.entries for tensor in entry.values())
        self.bytes_moved = 2 * self.bytes_held - sum(entry["grads"].nbytes for entry in self.entries)
        is_full = "full" in case.options
        own = {one.name: float(is_full) if one.is_a_switch else one.usual for one in self.rule.own_settings}
        own |= {name: 0.0 for name in _LEFT_OFF if name in own}
        clipping = {"max_tensor_norm": _MAX_TENSOR_NORM} if "tensor-clip" in case.options else {}
        self.group = group_of("stochastic" in case.options, 0, **_SHARED, **own, **clipping)
        owners = {role.name: self._owners(role.name) for role in self.rule.roles}
        self._lists = {name: [self.entries[place][name] for place in places] for name, places in owners.items()}
        self._optional = {role.name: owners[role.name] for role in self.rule.roles if role.optional}

    @staticmethod
    def covers(case: Case) -> list[AnyKernel]:
        has_thin_tiles = case.op == "adafactor" and NARROW_STACK in case.shapes
        return [*RULES[case.op].kernels, *([THIN_YS, THIN_XS, THIN_UPDATE] if has_thin_tiles else []), COUNT_STEPS]

    def _owners(self, name: str) -> list[int]:
        return [place for place, entry in enumerate(self.entries) if name in entry]

    def _entry(self, shape: torch.Size) -> _Entry:
        entry = {name: self.random(shape, dtype) for name, dtype in self.case.operands}
        if "channels-last" in self.case.options and len(shape) == 4:
            entry = {name: tensor.contiguous(memory_format=torch.channels_last) for name, tensor in entry.items()}
        for state in self.rule.state:
            if state.shape_for is not None and (own_shape := state.shape_for(shape)) is not None:
                entry[state.list_name] = self.random(own_shape, "float32")
        if self.device.type != "meta":
            for name, tensor in entry.items():
                if "_sq" in name:
                    tensor.abs_().add_(0.01)
                if name == "compensations":
                    tensor.mul_(2.0**-12)
        return entry | {"steps": torch.full((), float(_STEP), device=self.device)}

    def run(self) -> None:
        norms = fused_ops.foreach_norm(self._lists["grads"]) if "tensor-clip" in self.case.options else None
        groups = [self.group, self.group._replace(stochastic=False)] if "nearest" in self.case.options else [self.group]
        zeros = [0] * len(self.entries)
        step = Step(
            rule=self.rule,
            lists={**self._lists},
            owners={**self._optional},
            groups=groups,
            group_indices=zeros,
            offsets=zeros,
            count_steps=True,
            tensor_norms=norms,
        )
        take_step(step)

    def _kept(self, entry: _Entry) -> list[State]:
        return [state for state in self.rule.state if state.list_name in entry]

    def _stepped(
        self, entry: _Entry, formula: Formula, convert: Callable[[Tensor], Tensor], nudge: float = 0.0
    ) -> _Entry:
        """Returns the weights and the rule's state after `formula`, at the precision of `convert`."""
        values: Mapping[str, Scheduled] = self.group.values
        p, g = convert(entry["params"]), convert(entry["grads"])
        if "compensations" in entry:
            p = p + convert(entry["compensations"])
        if "tensor-clip" in self.case.options:
            g = g * (_MAX_TENSOR_NORM / (g.norm() + 1e-6)).clamp(max=1)
        state = {one.key: convert(entry[one.list_name]) for one in self._kept(entry)}
        p = formula(p, g * (1 + nudge) if nudge else g, state, values, convert(entry["steps"]) + 1)
        return {"params": p} | {one.list_name: state[one.key] for one in self._kept(entry)}

    def _stepped_eagerly(self, entry: _Entry) -> _Entry:
        return self._stepped(entry, self.rule.formula, Tensor.float)

    def _eager(self) -> None:
        for entry in self.entries:
            for name, value in self._stepped_eagerly(entry).items():
                entry[name].copy_(value)

    def _package_step(self, make: Callable[[list[Tensor]], torch.optim.Optimizer]) -> Callable[[], object]:
        params = [entry["params"].detach() for entry in self.entries]
        for param, entry in zip(params, self.entries, strict=True):
            param.grad = entry["grads"]
        return make(params).step

    def peers(self) -> Peers:
        peers: Peers = {"eager": lambda: self._eager, "compile": lambda: torch.compile(self._eager)}
        for package, make in _PACKAGE_PEERS.get(self.case.op, {}).items():
            if importlib.util.find_spec(package):
                peers[package] = functools.partial(self._package_step, make)
        return peers

    @functools.cached_property
    def _start(self) -> dict[int, _Entry]:
        """Returns whole tensors, since a rule may sum over them.

        The largest are left out, unless there are no others.
        """
        places = [place for place in sample_of(self.case) if self.entries[place]["params"].numel()]
        small = [place for place in places if self.entries[place]["params"].numel() <= 2**22]
        chosen = small or places[:1]
        return {place: {name: tensor.clone() for name, tensor in self.entries[place].items()} for place in chosen}

    @functools.cached_property
    def _oracle(self) -> tuple[_Entry, Tensor]:
        """Returns the results, and the weights that can be judged: a rule such as Lion's jumps where a sum changes
        sign.
        """
        results, below, above = (
            _joined([self._stepped(entry, ORACLES[self.case.op], self.exact, nudge) for entry in self._start.values()])
            for nudge in (0.0, -_NUDGE, _NUDGE)
        )
        return results, (above["params"] - below["params"]).abs() < _SHARED["lr"] / 100

    def verdicts(self, with_eager: bool = False) -> list[accuracy.Verdict]:
        for place, start in self._start.items():
            for name, values in start.items():
                self.entries[place][name].copy_(values)
        oracle, is_steady = self._oracle
        self.run()
        after = _joined([self.entries[place] for place in self._start])
        theirs = _joined([self._stepped_eagerly(entry) for entry in self._start.values()]) if with_eager else {}
        verdicts = []
        for name, expected in oracle.items():
            judged = is_steady if name == "params" else torch.ones_like(expected, dtype=torch.bool)
            got, expected = after[name].to(self.oracle_device)[judged], expected[judged]
            if name == "params" and "compensations" in after:  # together, these two hold 16 bits of mantissa
                whole = got.float() + after["compensations"].to(self.oracle_device)[judged]
                verdict = accuracy.judge(name, whole, expected, 2.0**-16)
            elif got.dtype == torch.bfloat16 and self.group.stochastic:
                verdict = accuracy.judge_stochastic(name, got, expected)
            else:
                verdict = accuracy.judge(name, got, expected)
            if with_eager:
                eager = theirs[name].to(self.oracle_device, got.dtype)[judged]
                verdict = verdict._replace(eager_error=accuracy.relative_error(eager, expected))
            verdicts.append(verdict)
        if "emas" in after:  # the average follows the parameter as it is stored
            before = self.exact(_joined(list(self._start.values()))["emas"])
            average = before.lerp(self.exact(after["params"]), 1 - _SHARED["ema_decay"])
            verdicts.append(accuracy.judge("emas", after["emas"], average))
        return verdicts


def optimizer_of(op: str) -> type[FusedOptimizer]:
    """Returns the public class that has the rule's name."""
    (name,) = [name for name in fused_ops.optim.__all__ if name.lower() == op]
    return getattr(fused_ops.optim, name)


class OptimizerTrial(RuleTrial):
    """Runs a case without options through the rule's public optimizer, whose defaults are the usual settings."""

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        options: dict[str, Any] = {one.name: False for one in self.rule.own_settings if one.is_a_switch}
        options |= {"lr": _SHARED["lr"], "weight_decay": _SHARED["weight_decay"]}
        self.optimizer = optimizer_of(case.op)(self._lists["params"], **options)
        for entry in self.entries:
            entry["params"].grad = entry["grads"]
            state = {one.key: entry[one.list_name] for one in self._kept(entry)}
            self.optimizer.state[entry["params"]] = state | {"step": entry["steps"]}

    def run(self) -> None:
        self.optimizer.step()


def _joined(entries: Sequence[_Entry]) -> _Entry:
    names = dict.fromkeys(name for entry in entries for name in entry)
    return {name: torch.cat([entry[name].flatten() for entry in entries if name in entry]) for name in names}
