"""Cases of the list operators and the optimizers."""

import dataclasses
import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from fused_ops_autotune.cases import adam, rules
from fused_ops_autotune.cases.adam import AdamTrial, adam_case, adam_variants, default_adam_case
from fused_ops_autotune.cases.adam8 import Adam8Trial
from fused_ops_autotune.cases.base import MAX_TENSORS, Case, ListTrial, Shapes
from fused_ops_autotune.cases.family import Call, Family, form_in, names_in
from fused_ops_autotune.cases.foreach import ELEMENTWISE, ElementwiseTrial
from fused_ops_autotune.cases.list_norms import ClipTrial, NormTrial
from fused_ops_autotune.cases.rules import NARROW_STACK, RULE_OPS, RuleTrial, rule_case, rule_variants

from fused_ops.abi import Role
from fused_ops.checks import dtype_name
from fused_ops.ops.list_norms.functions import CLIP_ROLES, NORM_ROLES

_TRIALS: dict[str, type[ListTrial]] = {
    **dict.fromkeys(ELEMENTWISE, ElementwiseTrial),
    "foreach_norm": NormTrial,
    "clip_grad_norm_": ClipTrial,
    "adam": AdamTrial,
    "adam8": Adam8Trial,
    **dict.fromkeys(RULE_OPS, RuleTrial),
}
# Name -> [count, shape] of each kind of parameter
_PARAMETERS = json.loads(Path(__file__).with_name("parameter_shapes.json").read_text())
PARAMETER_SHAPES = {name: [tuple(s) for count, s in kinds for _ in range(count)] for name, kinds in _PARAMETERS.items()}
# The names of the cases that come first in a short run, and of those that `bench --quick` times
COMMON_CASES = (
    *("adam", "adam stochastic", "adam clip ema", "adam8 stochastic", "foreach_addcmul"),
    *(f"{op} stochastic" for op in RULE_OPS),
)
QUICK_CASES = ("foreach_addcmul_", "adam", "adam stochastic", "adam clip ema")
# An aligned matrix, stacks of odd and of narrow ones, kernels of convolutions, vectors and nothing
RULE_SHAPES = [(70, 1160), (2, 9, 1030), NARROW_STACK, (40, 9, 3, 3), (24, 30, 1, 1), (1031,), (), (0,)]
# One for each of Adafactor's thin tiles, on any backend. In `channels_last`, the last has no unit stride.
_THIN_SHAPES = [(520, 3), (260, 7), (130, 20), (130, 32), (70, 50), (35, 100), (35, 260), (3, 1030), (1, 2, 9, 70)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ListFamily(Family):
    kind: ClassVar[str] = "lists"
    rank: ClassVar[int] = 2  # a file has the number of tensors, and that of all their elements

    trials: Mapping[str, type[ListTrial]]  # by operator
    workloads: Mapping[str, Shapes]
    # Takes a label, the shapes, perhaps a dtype, and whether to include the rarer operators.
    cases_at: Callable[[str, Shapes, str | None, bool], list[Case]]

    @property
    def ops(self) -> Collection[str]:
        return self.trials.keys()


def _free_dtypes(roles: Sequence[Role]) -> dict[str, tuple[str, ...]]:
    return {
        role.name: tuple(map(dtype_name, role.dtypes)) for role in roles if len(role.dtypes) > 1 and not role.same_dtype
    }


# Every list operator but Adam -> the lists whose dtype a case chooses -> the choices
LIST_OPS = {
    **{name: _free_dtypes(operator.arguments) for name, operator in ELEMENTWISE.items()},
    "foreach_norm": _free_dtypes(NORM_ROLES),
    "clip_grad_norm_": _free_dtypes(CLIP_ROLES),
}


def dtypes_of(list_op: str) -> tuple[str, ...]:
    return next(iter(LIST_OPS[list_op].values()))


def list_case(op: str, workload: str, shapes: Shapes, dtype: str, others: str = "") -> Case:
    """`others` is the dtype of the lists after the first, for an operator that can mix them."""
    first, *rest = LIST_OPS[op]
    operands = ((first, dtype), *((name, others or dtype) for name in rest))
    return Case(op, workload, tuple(map(tuple, shapes)), operands, (f"from-{others}",) if others else ())


def _cases_at(workload: str, shapes: Shapes, dtype: str | None, with_rarer: bool) -> list[Case]:
    """Unless `with_rarer`, one list is enough for the rarer operators and variants."""
    cases = [list_case("foreach_addcmul", workload, shapes, dtype or "bfloat16")]
    if dtype != "int32":
        cases += [default_adam_case(workload, shapes, kind) for kind in ([dtype] if dtype else ["float32", "bfloat16"])]
        cases.append(default_adam_case(workload, shapes, dtype or "float32", "clip", "ema"))
        rounding = ["stochastic"] if dtype in (None, "bfloat16") else []
        cases.append(adam_case(workload, shapes, dtype or "bfloat16", *rounding, moments="int8"))
    if with_rarer or workload == "dit-xl":
        rarer = [op for op in LIST_OPS if op != "foreach_addcmul" and dtype in (None, *dtypes_of(op))]
        cases += [list_case(op, workload, shapes, dtype or "float32") for op in rarer]
        cases += [rule_case(op, workload, shapes, dtype or "bfloat16") for op in RULE_OPS if dtype != "int32"]
    if workload == "dit-xl" and dtype is None:
        cases += [
            adam_case(workload, shapes, "bfloat16", "kahan"),
            adam_case(workload, shapes, "bfloat16", "stochastic", moments="float32"),
            adam_case(workload, shapes, "float32", "stochastic", moments="bfloat16"),
            adam_case(workload, shapes, "float32", moments="int8"),
        ]
    return cases


def _in_every_dtype(workload: str, shapes: Shapes) -> list[Case]:
    lists = [list_case(op, workload, shapes, dtype) for op in LIST_OPS for dtype in dtypes_of(op)]
    mixes = [("float32", "bfloat16"), ("bfloat16", "float16"), ("float16", "float32")]
    mixed = [list_case(op, workload, shapes, *mix) for op, free in LIST_OPS.items() if len(free) > 1 for mix in mixes]
    return [*lists, *mixed, *adam_variants(workload, shapes), *rule_variants(workload, RULE_SHAPES)]


def _edge_cases() -> list[Case]:
    lists = []
    for name, sizes in {"ones": [(1,)], "past-2^31": [(2**31 + 8,)], "misaligned": [(4096,), (7,)]}.items():
        options = ["misaligned"] if name == "misaligned" else []
        lists += [
            list_case(op, name, sizes, "bfloat16").having(*options)
            for op in ("foreach_addcmul_", "accumulate", "foreach_norm")
        ]
        lists += [
            rule_case(op, name, [(2, *size) for size in sizes], "bfloat16", *options) for op in RULE_OPS if options
        ]
        lists.append(adam_case(name, sizes, "bfloat16", "stochastic", "clip", *options))
        lists.append(adam_case(name, sizes, "bfloat16", "stochastic", *options, moments="int8"))
    return lists


def _thin_case(dtype: str, *options: str) -> Case:
    return rule_case("adafactor", "thin", _THIN_SHAPES, dtype, "channels-last", *options)


def _audited_cases() -> list[Case]:
    sizes = [(1152, 4), (77,), (0,)]
    heaviest = adam_case("heaviest", sizes, "float32", "ema", "clip", "l2", moments="int8")
    thin = [_thin_case("float32", "full", "ema", "tensor-clip"), _thin_case("bfloat16", "full", "kahan")]
    return [*_in_every_dtype("dtypes", sizes), heaviest, *thin, *_edge_cases()]


def _emulated_cases() -> list[Case]:
    sizes = [(20000,), (0,), (24,), (1031,)]  # several chunks, whole and partial blocks, and nothing
    return [
        *[list_case(op, "small", sizes, "bfloat16") for op in LIST_OPS],
        *[list_case("foreach_addcmul_", "small", sizes, dtype) for dtype in dtypes_of("foreach_addcmul_")],
        list_case("foreach_addcmul", "misaligned", sizes, "bfloat16").having("misaligned"),
        *adam_variants("small", sizes),
        *rule_variants("small", RULE_SHAPES),
        _thin_case("bfloat16", "full", "kahan"),
        adam_case("misaligned", sizes, "bfloat16", "stochastic", "misaligned"),
    ]


def _recorded(call: Call) -> list[Case]:
    op, (tensors, elements), operands = call["op"], call["shape"], call["operands"]
    if tensors > MAX_TENSORS:
        raise ValueError(f"it has {tensors:,} tensors, more than the limit of {MAX_TENSORS:,}")
    options: tuple[str, ...] = ()
    shape: tuple[int, ...] = (math.ceil(elements / tensors),)
    if op in RULE_OPS:
        options, shape = names_in(call, "options", rules.SWITCHES), (math.ceil(shape[0] / 1024), 1024)
        allowed = rules.recorded_dtypes(op, operands)
    elif op in LIST_OPS:
        allowed = LIST_OPS[op]
    else:
        options = names_in(call, "options", adam.SWITCHES)
        operands = {"steps": "float32"} | operands
        allowed = adam.recorded_dtypes(operands, is_coded=op == "adam8")
    forms = tuple((name, form_in(operands, name, dtypes)) for name, dtypes in allowed.items())
    return [Case(op, "recorded", (shape,) * tensors, forms, options)]


FAMILY = ListFamily(
    trials=_TRIALS,
    workloads=PARAMETER_SHAPES | {"flux1": PARAMETER_SHAPES["flux1"][::10]},  # to fit one device
    first_workloads=("dit-xl", "flux1-lora16", "wan-1.3b"),
    cases_at=_cases_at,
    checked=_in_every_dtype("small", [(96, 130), (0,), (1031,), (7,), (3, 5, 2, 2)]),
    audited=_audited_cases(),
    emulated=_emulated_cases(),
    recorded=_recorded,
)
