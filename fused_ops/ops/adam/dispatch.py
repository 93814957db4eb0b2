"""The Adam step as a torch.library op. Its parameters are the fields of the step's records, by the same names."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from fused_ops.abi.adam import OPTIONAL_LISTS, Lists
from fused_ops.ops.adam import step
from fused_ops.ops.adam.groups import FlatGroups, Group, flatten, unflatten
from fused_ops.ops.adam.records import Control, Entries, Report
from fused_ops.runtime.registration import Op, constant, is_unobserved, register

# Name -> type in the schema
_ENTRIES = dict.fromkeys(("groups", "offsets"), "int[]")
_GROUPS = {"group_floats": "float[]", "group_tensors": "Tensor?[]", "group_integers": "int[]"}
_CONTROL = {"eps_in_root": "bool", "max_norm": "float"} | dict.fromkeys(Control().tensors(), "Tensor?")
_REPORT = {name: f"Tensor({name}!)?" for name in Report._fields}


def _register(name: str, count_steps: bool) -> Op:
    parameters = {
        role.name: f"Tensor({role.name}!)[]" if role.written else "Tensor[]" for role in step.roles_for(count_steps)
    }
    parameters |= {f"{optional}_owners": "int[]" for optional in OPTIONAL_LISTS}
    parameters |= _ENTRIES | _GROUPS | _CONTROL | _REPORT

    def implementation(*arguments: Any) -> None:
        given = dict(zip(parameters, arguments, strict=True))

        def only(names: Iterable[str]) -> dict[str, Any]:
            return {name: given[name] for name in names}

        step.run(
            lists=Lists(**only(Lists._fields)),
            entries=Entries(**only(_ENTRIES), owners={name: given[f"{name}_owners"] for name in OPTIONAL_LISTS}),
            groups=unflatten(FlatGroups(**only(_GROUPS))),
            control=Control(count_steps=count_steps, **only(_CONTROL)),
            report=Report(**only(_REPORT)),
        )

    schema = f"{name}({', '.join(f'{kind} {parameter}' for parameter, kind in parameters.items())}) -> ()"
    return register(schema, implementation, lambda *_: None, uploads=True)


# One implementation. The schemas differ in whether steps are written.
_READS_STEPS = _register("_adam_update_", count_steps=False)
_COUNTS_STEPS = _register("_adam_step_", count_steps=True)


def adam_step_(lists: Lists, entries: Entries, groups: Sequence[Group], control: Control, report: Report) -> None:
    """Checks no hyperparameter's range: that is the caller's choice."""
    if is_unobserved(itertools.chain(*lists, [tensor for _, tensor in step.scalars_of(groups, control)])):
        step.run(lists, entries, groups, control, report)
        return
    flat = flatten(groups)
    # Not `_replace`, which torch 2.7 cannot trace.
    control = Control(control.count_steps, control.eps_in_root, constant(control.max_norm), **control.tensors())
    (_COUNTS_STEPS if control.count_steps else _READS_STEPS)(
        **{name: list(getattr(lists, name)) for name in Lists._fields},
        **{f"{name}_owners": list(entries.owners.get(name, ())) for name in OPTIONAL_LISTS},
        **{name: list(getattr(entries, name)) for name in _ENTRIES},
        **{name: getattr(flat, name) for name in _GROUPS},
        **{name: getattr(control, name) for name in _CONTROL},
        **{name: getattr(report, name) for name in _REPORT},
    )
