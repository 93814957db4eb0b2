"""The sweep's matchups of the list operators and the optimizers."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from fused_ops_autotune.benchmarking.sweep import matchups
from fused_ops_autotune.benchmarking.sweep.matchups import COMPILED_SIZES, SIZES, Matchup, Sides
from fused_ops_autotune.cases.adam import AclnnAdamTrial, adam_case
from fused_ops_autotune.cases.base import Case, Peers, Shapes, Trial, label_of
from fused_ops_autotune.cases.catalog import build
from fused_ops_autotune.cases.foreach import AclnnAddcmulTrial
from fused_ops_autotune.cases.lists import LIST_OPS, list_case
from fused_ops_autotune.cases.rules import RULE_OPS, OptimizerTrial, optimizer_of, rule_case

import fused_ops

_DTYPE = "float32"  # of a LoRA's matrices, and the dtype in which torch's own operators do best on a CPU
_SHAPES: dict[str, Shapes] = {
    "tiny": [(8, 8)] * 3,
    "medium": [(128, 128), (128,)] * 32,
    "large": [(1024, 2048)] * 4,
    "thin": [(16, 3072), (3072, 16), (16, 12288), (12288, 16)] * 4,  # a LoRA of FLUX.1
    "odd": [(33, 1031), (1031,), (7,), (3, 5, 3, 3), (257, 129)] * 4,
    "transposed": [(256, 384)] * 8,
}
# Public name -> the options of the case that calls it
_ADAM_OPTIONS = {
    "optim.AdamW": (),
    "optim.Adam": ("l2",),
    "optim.AccumulatingAdam": ("eps_in_root",),
    "adamw_step_": ("functional",),
}


class _Function(NamedTuple):
    name: str
    case_of: Callable[..., Case]  # takes a label, shapes and a dtype
    trial_of: Callable[[Case, torch.device], Trial] = build


def _adam_case(options: tuple[str, ...], label: str, shapes: Shapes, dtype: str) -> Case:
    return adam_case(label, shapes, dtype, *options)


def _functions() -> list[_Function]:
    return [
        *(_Function(op, functools.partial(list_case, op)) for op in LIST_OPS if op in fused_ops.__all__),
        _Function(
            "aclnn.foreach_addcmul_scalar_list", functools.partial(list_case, "foreach_addcmul"), AclnnAddcmulTrial
        ),
        *(_Function(name, functools.partial(_adam_case, options)) for name, options in _ADAM_OPTIONS.items()),
        _Function("aclnn.apply_adam_w_v2", functools.partial(_adam_case, ("functional",)), AclnnAdamTrial),
        _Function("optim.AdamW8bit", functools.partial(adam_case, moments="int8")),
        *(
            _Function(f"optim.{optimizer_of(op).__name__}", functools.partial(rule_case, op), OptimizerTrial)
            for op in RULE_OPS
        ),
    ]


def _peers(trial: Trial, interface: str) -> Peers:
    """A loop over the tensors is the peer only where nobody has a better one."""
    peers = trial.peers()
    if interface == "compiled" and "compile" in peers:
        return {"compile": peers["compile"]}
    return {name: peer for name, peer in peers.items() if name not in ("eager", "compile")} or {"eager": peers["eager"]}


def _set_up(function: _Function, case: Case, interface: str, device: torch.device) -> Sides:
    trial = function.trial_of(case, device)
    if interface == "compiled":
        vars(trial)["run"] = torch.compile(trial.run, dynamic=False)  # so that the verdicts are of the compiled call
    return Sides(trial.run, _peers(trial, interface), matchups.meet_the_standard(trial.verdicts()))


def _matchups(function: _Function, size: str, shapes: Shapes, variant: str = "") -> Iterator[Matchup]:
    case = function.case_of(size, shapes, _DTYPE)
    case = case.having("transposed") if size == "transposed" else case
    shape = f"{len(shapes)} tensors: {', '.join(dict.fromkeys(map(label_of, shapes)))}"
    interfaces = ["eager", "compiled"] if size in COMPILED_SIZES else ["eager"]
    for interface in ["aclnn"] if function.name.startswith("aclnn.") else interfaces:
        set_up = functools.partial(_set_up, function, case, interface)
        yield Matchup(function.name, variant, interface, size, shape, _DTYPE, set_up)


def all_matchups() -> list[Matchup]:
    functions = {function.name: function for function in _functions()}
    found: list[Matchup] = []
    for function in functions.values():
        for size in SIZES:
            found += _matchups(
                function, size, [*_SHAPES[size]] * (matchups.growth_of_large() if size == "large" else 1)
            )
    found += _matchups(functions["aclnn.apply_adam_w_v2"], "tiny", [(8, 8)], "one tensor")
    found += _matchups(functions["optim.Adafactor"], "thin", [(12288, 4)], "12288x4")
    return found
