"""The sweep's matchups of the row operators, and of `linear`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from fused_ops_autotune.benchmarking.sweep import matchups
from fused_ops_autotune.benchmarking.sweep.matchups import COMPILED_SIZES, Matchup, Sides
from fused_ops_autotune.cases import dequantize, linear, modulation
from fused_ops_autotune.cases.base import Case, label_of, with_backward
from fused_ops_autotune.cases.catalog import ROW_FAMILIES
from fused_ops_autotune.cases.dequantize import dequantize_case
from fused_ops_autotune.cases.modulation import row_case
from fused_ops_autotune.cases.rows import Function, RowFamily, RowTrial, Shape
from torch import Tensor

import fused_ops
from fused_ops import torch_internals

# Size -> B, S, heads and the width of each. An operator without heads gets their product for its width.
_SHAPES = {
    "tiny": (2, 16, 2, 32),
    "medium": (2, 128, 18, 64),
    "large": (1, 1536, 24, 128),
    "thin": (1, 16384, 1, 4),
    "odd": (3, 101, 7, 74),
    "transposed": (2, 128, 18, 64),
}
_BEYOND_THE_CACHE = (1, 4608, 3072)
_ACLNN_NAMES = {"ada_layer_norm": "ada_layer_norm_v2", "modulate": "modulate"}
_MODULE_NAMES = {"ada_layer_norm": "AdaLayerNorm", "ada_rms_norm": "AdaRMSNorm"}
_LINEAR_WIDTH = 1536
_RANKS = (4, 16, 64, 256)
_NO_RIVALS = ("compile", "compile-contiguous", "copy")  # of a call that is not compiled


def _block_for(trial: RowTrial) -> torch.nn.Module:
    """Makes a model of the trial's expression. Each has a class of its own, since `patch` keeps guards for a class."""
    expression = trial.oracle.function

    class Block(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.widths = {name: trial.given[name].shape[-1] for name in ("x", "prefix") if name in trial.given}

        def forward(self, **arguments: Any) -> Any:
            for name, width in self.widths.items():  # `patch` fuses only fixed widths, which a model's layers give
                assert arguments[name].shape[-1] == width
            return expression(**arguments)

    return Block()


def _through_aclnn(op: str) -> Function:
    function = getattr(fused_ops.aclnn, _ACLNN_NAMES[op])
    return (lambda **arguments: function(**arguments)[0]) if op == "ada_layer_norm" else function


def _through_a_module(case: Case) -> Function:
    module = getattr(fused_ops.nn, _MODULE_NAMES[case.op])(case.shapes[0][-1])

    def function(x: Tensor, scale: Tensor, shift: Tensor, weight: None, bias: None = None) -> Tensor:
        return module(x, scale, shift)

    return function


def _ours(trial: RowTrial, interface: str) -> Function:
    if interface == "aclnn":
        return _through_aclnn(trial.case.op)
    if interface == "nn":
        return _through_a_module(trial.case)
    if interface == "patched":
        fused_ops.patch(block := _block_for(trial))
        return block
    return torch.compile(trial.function, dynamic=False) if interface == "compiled" else trial.function


def _peer_functions(trial: RowTrial, interface: str) -> dict[str, Function]:
    if interface == "patched":
        return {"eager": _block_for(trial)}
    functions = trial.peer_functions()
    if interface == "compiled":
        return {"compile": functions["compile"]}
    return {name: function for name, function in functions.items() if name not in _NO_RIVALS}


def _set_up(family: RowFamily, case: Case, interface: str, device: torch.device) -> Sides:
    trial = RowTrial(family, case, device)
    trial.function = _ours(trial, interface)
    with torch_internals.repeatable_backward():
        if interface == "patched" or family is linear.FAMILY:
            is_accurate = matchups.are_as_good_as_eager(trial.verdicts(with_eager=True))
        else:
            is_accurate = matchups.meet_the_standard(trial.verdicts())
        ours = trial.both_passes(trial.function)
    peers = {name: functools.partial(trial.both_passes, one) for name, one in _peer_functions(trial, interface).items()}
    return Sides(ours, {**peers}, is_accurate)


def _set_up_beside_a_copy(matchup: Matchup, case: Case, device: torch.device) -> Sides:
    def copy() -> Callable[[], object]:
        source = torch.ones(case.shapes[0], dtype=getattr(torch, case.dtype), device=device)
        return functools.partial(torch.empty_like(source).copy_, source)

    return matchup.set_up(device)._replace(peers={"copy": copy})


def _matchup(family: RowFamily, case: Case, interface: str, *notes: str) -> Matchup:
    """The case's workload is the name of its size."""
    function = case.op
    if (case.op, interface) == ("gelu_tanh", "patched"):
        case = case.having("joined")  # the one form that `patch` fuses on every device
    if interface in ("aclnn", "nn"):
        function = f"{interface}.{(_ACLNN_NAMES if interface == 'aclnn' else _MODULE_NAMES)[case.op]}"
    options = [option for option in case.options if option not in ("backward", "transposed")]
    variant = " ".join([*notes, *options, *(["+backward"] if "backward" in case.options else [])])
    set_up = functools.partial(_set_up, family, case, interface)
    return Matchup(function, variant, interface, case.workload, label_of(case.shapes[0]), case.dtype, set_up)


def _through_each_interface(family: RowFamily, case: Case) -> Iterator[Matchup]:
    offered = {
        "eager": True,
        "aclnn": case.op in _ACLNN_NAMES,
        "nn": case.op in _MODULE_NAMES,
        "compiled": case.workload in COMPILED_SIZES,
        "patched": case.op != "dequantize",  # which `patch` finds only inside a linear layer
    }
    return (_matchup(family, case, interface) for interface, is_offered in offered.items() if is_offered)


def _shape_for(family: RowFamily, size: str) -> Shape:
    batch, seq, heads, width = _SHAPES[size]
    seq *= matchups.growth_of_large() if size == "large" else 1
    return (batch, seq, heads, width) if family.rank == 4 else (batch, seq, heads * width)


def _of_the_catalogue() -> Iterator[Matchup]:
    """An operator's first case goes through every interface, and its other variants only through its function."""
    for family in ROW_FAMILIES:
        for size in _SHAPES:
            # A CPU's eager operators have a higher fixed cost in 16 bits, which would flatter ours.
            cases = family.cases_at(size, _shape_for(family, size), "float32" if size == "tiny" else "bfloat16", True)
            seen = set()
            for case in cases:
                kind = case.op, "backward" in case.options
                case = case.having("transposed") if size == "transposed" else case
                yield from [_matchup(family, case, "eager")] if kind in seen else _through_each_interface(family, case)
                seen.add(kind)


def _linear_cases() -> Iterator[Case]:
    case = functools.partial(linear.linear_case, dtype=matchups.dtype_of_products())
    yield case("tiny", (1, 64, 64), rank=4)
    for size, tokens in (("medium", 64), ("medium", 256), ("large", 1024 * matchups.growth_of_large())):
        shape = 1, tokens, _LINEAR_WIDTH
        yield from (case(size, shape, rank=rank) for rank in _RANKS)
        yield case(size, shape, rank=16, is_coded=True)
    yield case("thin", (1, 16384, 16), rank=4)
    yield case("odd", (3, 101, 518), rank=7)
    yield case("transposed", (2, 128, 1152), rank=16).having("transposed")


def _of_linear() -> Iterator[Matchup]:
    for case in with_backward(list(_linear_cases())):
        for matchup in _through_each_interface(linear.FAMILY, case):
            is_usual = case.workload == "tiny" or dict(case.settings)["rank"] == 16
            if matchup.interface != "compiled" or is_usual:
                yield matchup


def _like_for_like() -> Iterator[Matchup]:
    """Yields the calls that do just the work of a copy, or of another library's operator."""
    for op in ("ada_layer_norm", "modulate"):
        case = row_case(op, "large", _BEYOND_THE_CACHE, "bfloat16")
        matchup = _matchup(modulation.FAMILY, case, "eager", "beside a copy")
        yield matchup._replace(set_up=functools.partial(_set_up_beside_a_copy, matchup, case))
    shape = _shape_for(modulation.FAMILY, "large")
    plain_norm = row_case("ada_rms_norm", "large", shape, "bfloat16", scale="", shift="", weight="bfloat16")
    yield _matchup(modulation.FAMILY, plain_norm, "eager", "unmodulated")
    yield _matchup(dequantize.FAMILY, dequantize_case("large", shape, "bfloat16", "int8", (0, 1), "float32"), "eager")


def all_matchups() -> list[Matchup]:
    return [*_of_the_catalogue(), *_like_for_like(), *_of_linear()]
