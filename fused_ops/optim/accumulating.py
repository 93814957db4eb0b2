"""onert-micro's Adam, which sums gradients over several backward passes before it updates."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_ops.abi import Role
from fused_ops.checks import check_shape
from fused_ops.errors import ArgumentError
from fused_ops.ops import shards
from fused_ops.ops.foreach.operators import Formula, ListOperator, run
from fused_ops.optim import checkpoints
from fused_ops.optim.adam.rule import ONERT_ADAM
from fused_ops.optim.base import FusedOptimizer, check_parameter
from fused_ops.optim.checkpoints import MOMENTS, Loader
from fused_ops.optim.groups import Group, ParamGroup, Scheduled, betas_of
from fused_ops.optim.rule import Step
from fused_ops.runtime import memory
from fused_ops.runtime.registration import is_unobserved, register
from fused_ops.runtime.scope import is_dry_run

_ROWS = ("all", "upper", "lower")
_ROUNDINGS = ("nearest", "stochastic", "auto")
_HELD_SUMS = "held sums"
_HOST = torch.device("cpu")
# The shared options that this optimizer lacks. Its groups and checkpoints do not have these keys.
_SWITCHED_OFF = {
    "weight_decay": 0.0,
    "max_grad_norm": None,
    "max_tensor_norm": None,
    "ema_decay": None,
    "state_dtype": None,
}

ACCUMULATE = ListOperator(
    "accumulate", Formula("accumulate", torch.add), (Role("sums", written=True, dtypes=(torch.float32,)), Role("grads"))
)


def _accumulate(sums: Sequence[Tensor], grads: Sequence[Tensor], held: Sequence[bool]) -> None:
    if len(held) != len(sums):
        raise ArgumentError(f"held has {len(held)} values; expected {len(sums)}")
    run(ACCUMULATE, {"sums": sums, "grads": grads}, reads_first=held)


_ACCUMULATE_OP = register(
    "_accumulate_(Tensor(a!)[] sums, Tensor[] grads, bool[] held) -> ()", _accumulate, lambda *_: None, uploads=True
)


def accumulate_(sums: Sequence[Tensor], grads: Sequence[Tensor], held: Sequence[bool]) -> None:
    """Computes sums[i] += grads[i] where held[i], and sums[i] = grads[i] elsewhere."""
    (_accumulate if is_unobserved(itertools.chain(sums, grads)) else _ACCUMULATE_OP)(sums, grads, held)


def _trained(tensor: Tensor, group: ParamGroup) -> Tensor:
    """Returns the rows that the group trains."""
    if group["rows"] == "all":
        return tensor
    memory.check_copyable("a parameter or its gradient", tensor)
    half = tensor.shape[0] // 2
    return tensor[:half] if group["rows"] == "upper" else tensor[half:]


class _AccumulatingLoader(Loader):
    def read_options(self, own: ParamGroup, saved: ParamGroup) -> ParamGroup:
        options = own | saved
        return options | {"rows": checkpoints.without_contents(options["rows"])}

    def read_state(self, name: str, saved: dict[str, Any], param: Tensor, group: ParamGroup) -> dict[str, Any]:
        rows, state = _trained(param, group), dict(saved)
        for key in saved.keys() & {*MOMENTS, "grad_sum"}:
            state[key] = checkpoints.state_like(f"in {name}, the saved {key}", saved[key], rows, torch.float32)
        return state

    def finish_groups(self, groups: list[ParamGroup], checkpoint: dict[str, Any]) -> list[ParamGroup]:
        """Reads the one count. It goes with all the moments, so neither may come without the other."""
        saved_groups, name = checkpoint["param_groups"], "the checkpoint's param_groups[0]"
        keys = [key for group in saved_groups for key in group["params"] if checkpoint["state"].get(key)]
        has_sums = any("grad_sum" in checkpoint["state"][key] for key in keys)
        for group in saved_groups:
            checkpoints.check_contents(group.get("rows"), [*group, _HELD_SUMS] if has_sums else group)
        if keys:
            checkpoints.check_keys(name, saved_groups[0], ("step",))
        count = checkpoints.step_count(f"in {name}, step", saved_groups[0].get("step", 0), torch.int64, _HOST)
        if count > 0:
            if not keys:
                raise ArgumentError(f"the checkpoint is at step {count.item()}, but lacks exp_avg and exp_avg_sq")
            for key in keys:
                checkpoints.check_keys(checkpoints.state_name(key), checkpoint["state"][key], MOMENTS)
        return [groups[0] | {"step": count}, *groups[1:]]


class AccumulatingAdam(FusedOptimizer):
    """This is the Adam of onert-micro, Samsung's runtime for microcontrollers. It sums gradients before it updates.

    A step is `p -= lr * m_hat / sqrt(v_hat + eps)`, on the sum of the gradients taken since the last step.

    The group option `rows` trains `"all"` of dimension 0, its `"upper"` half or its `"lower"` half. Moments and sums
    are float32, and cover those rows only. The one step counter is `param_groups[0]["step"]`.

    Args:
        params: Parameters of any shapes in float32, float16 or bfloat16, or dicts that define groups of them.
        lr: The learning rate: a number, or a tensor of one element.
        betas: The decays of the two moments.
        eps: Added to the second moment, inside the root.
        rows: The default of that group option.
        rounding: How bfloat16 is stored: `"auto"` or `"stochastic"`; or `"nearest"`, which loses small updates.
        seed: The seed of the stochastic rounding.
        fused_unscale: Unscale, and skip on overflow, inside the step. If false, a GradScaler does both.

    Raises:
        ArgumentError: If an option is out of range, or a parameter is complex or float64.
    """

    _rule = ONERT_ADAM
    _loader = _AccumulatingLoader
    _shared_defaults: ClassVar[ParamGroup] = {}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float | Tensor = 1e-7,
        *,
        rows: str = "all",
        rounding: str = "auto",
        seed: int = 0,
        fused_unscale: bool = False,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "rows": rows}
        # Only where they are set: a distributed checkpoint loads only if it has every key that the groups have.
        if (rounding, seed) != ("auto", 0):
            defaults |= {"rounding": rounding, "seed": seed}
        super().__init__(params, defaults, fused_unscale=fused_unscale)
        self.full_reset()

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Is also true while sums are held. A scaler cannot see those, and this makes it show itself to the step."""
        return self._fused_unscale or self._holds_sums()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        del self.defaults["differentiable"]  # torch adds it, and the constructor does not take it

    def _settings(self, group: ParamGroup) -> dict[str, Scheduled]:
        if (rounding := group.get("rounding", "auto")) not in _ROUNDINGS:
            raise ArgumentError(f"rounding is {rounding!r}; expected one of {', '.join(_ROUNDINGS)}")
        return {**betas_of(group), "eps": group["eps"]}

    def _in_force(self, group: ParamGroup) -> ParamGroup:
        return {"rounding": "auto", "seed": 0, **group, **_SWITCHED_OFF}

    def _check_defaults(self, defaults: ParamGroup) -> None:
        """Checks nothing, since a default matters only in a group that takes it."""

    def _check_group(self, group: ParamGroup) -> None:
        super()._check_group(group)
        if group["rows"] not in _ROWS:
            raise ArgumentError(f"rows is {group['rows']!r}; expected one of {', '.join(_ROWS)}")
        if group["rows"] != "all" and any(p.dim() == 0 or shards.is_distributed(p) for p in group["params"]):
            raise ArgumentError(f"rows is {group['rows']!r}; expected 'all' for a scalar or sharded parameter")

    def _encode_options(self, saved_groups: list[ParamGroup]) -> None:
        for index, group in enumerate(saved_groups):
            contents: list[str] = [name for name in ("rounding", "seed") if name in group]
            if index == 0 and self._holds_sums():
                contents.append(_HELD_SUMS)
            group["rows"] = checkpoints.with_contents(group["rows"], contents)

    def _members(self) -> Iterator[tuple[int, ParamGroup, Tensor]]:
        """Yields each parameter, after its group's index and its group."""
        for index, group in enumerate(self.param_groups):
            for param in group["params"]:
                yield index, group, param

    def _init_group(self) -> None:
        """Makes the moments on first use. torch.compile runs a method of this name eagerly."""
        for group in self.param_groups:
            self._check_group(group)
        for index, (_, group, param) in enumerate(self._members()):
            if param.grad is not None:
                check_parameter(f"the gradient of params[{index}]", param.grad)
                rows, state = _trained(param, group), self.state[param]
                for name in MOMENTS:
                    if name not in state:
                        state[name] = torch.zeros_like(rows, dtype=torch.float32)
                    check_shape(f"{name} of params[{index}]", state[name].shape, rows.shape)

    def _holds_sums(self) -> bool:
        return any("grad_sum" in state for state in self.state.values())

    @torch.no_grad()
    def accumulate(self) -> None:
        """Adds each `.grad` to its held sum, and sets it to None.

        Raises:
            ArgumentError: If a gradient does not suit its parameter.
        """
        self._init_group()
        taken = [(group, param) for _, group, param in self._members() if param.grad is not None]
        held = ["grad_sum" in self.state[param] for _, param in taken]
        sums = [
            self.state[param]["grad_sum"] if is_held else torch.empty_like(_trained(param, group), dtype=torch.float32)
            for (group, param), is_held in zip(taken, held, strict=True)
        ]
        if taken:
            grads = [shards.local(_trained(shards.placed_like(param.grad, param), group)) for group, param in taken]
            accumulate_([shards.local(total) for total in sums], grads, held)
        if is_dry_run():
            return
        for (_, param), total in zip(taken, sums, strict=True):
            self.state[param]["grad_sum"] = total
            param.grad = None

    def _gather(self, groups: Sequence[Group], only: Collection[int] | None = None) -> Step:
        """Returns a step of the trained rows of the parameters that have a sum or a gradient."""
        params, grads, states, group_indices = [], [], [], []
        for index, group, param in self._members():
            state = self.state.get(param, {})
            if "grad_sum" in state:
                grads.append(state["grad_sum"])
            elif param.grad is not None:
                grads.append(_trained(param.grad, group))
            else:
                continue
            params.append(_trained(param, group))
            states.append(state)
            group_indices.append(index)
        moments = {f"{key}s": [state[key] for state in states] for key in MOMENTS}
        counts = [self.param_groups[0]["step"] + 1] * len(params)
        return Step(
            rule=self._rule,
            lists={"params": params, "grads": grads, "steps": counts, **moments},
            owners={},
            groups=groups,
            group_indices=group_indices,
            offsets=[0] * len(params),
        )

    def _update(self, grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
        """Takes any pending `.grad` too, and drops the sums. The count is on the host, so it waits for `found_inf`."""
        self._init_group()
        holds_sums = self._holds_sums()
        if holds_sums:
            if found_inf is not None:
                raise ArgumentError("a GradScaler cannot check or unscale held sums; let gradients add up in .grad")
            self.accumulate()
        if found_inf is not None:
            memory.check_copyable("found_inf", found_inf)
        has_gradients = holds_sums or any(param.grad is not None for _, _, param in self._members())
        if has_gradients and (found_inf is None or not found_inf):
            counter = self.param_groups[0]["step"]
            memory.check_copyable("step", counter, written=True)
            super()._update(grad_scale, None)
            counter.add_(not is_dry_run())
        if is_dry_run():
            return
        self.reset()
        for _, _, param in self._members():
            param.grad = None

    def reset(self) -> None:
        """Drops the held sums."""
        for state in self.state.values():
            state.pop("grad_sum", None)

    def full_reset(self) -> None:
        """Drops the sums, the moments and the step count."""
        self.state.clear()
        self.param_groups[0]["step"] = torch.zeros((), dtype=torch.int64, device=_HOST)

    @property
    def is_reset(self) -> bool:
        """Returns whether there are no moments."""
        return not all(any(name in state for state in self.state.values()) for name in MOMENTS)
