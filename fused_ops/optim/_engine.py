"""The base of every optimizer with an update rule: clipping, EMA, rounding, checkpoints and stepping in backward."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any, ClassVar, TypedDict

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fused_ops.checks import check_number, check_tensor, dtype_name
from fused_ops.errors import ArgumentError
from fused_ops.ops import shards
from fused_ops.ops.list_norms.norms import norms_of_whole_tensors
from fused_ops.ops.list_norms.squares import global_sum_of_squares, sum_of_squares
from fused_ops.ops.steps.dispatch import step_
from fused_ops.ops.steps.groups import Group, Scheduled, snapshot
from fused_ops.ops.steps.records import Control, Entries, Lists, Report
from fused_ops.ops.steps.rule import Rule
from fused_ops.optim import (
    _backward_checks,
    _blank_state,
    _checkpoints,
    _in_backward,
    _left_behind,
    _lists,
    _options,
    _replicas,
    _skips,
    _state,
)
from fused_ops.optim._base import FusedOptimizer, check_parameter
from fused_ops.optim._ema import EmaAccess
from fused_ops.optim._loss_scaling import LossScaling
from fused_ops.optim._options import ParamGroup
from fused_ops.optim._sharded_step import ShardedStep
from fused_ops.runtime import memory
from fused_ops.runtime.scope import is_dry_run


class SharedOptions(TypedDict, total=False):
    """Lists the keyword arguments that `Adam`, `AdamW`, `Adafactor` and `Lion` all take.

    Attributes:
        max_grad_norm: Clip the norm of all gradients together, and skip the step if it is not finite. None or 0 is off.
        max_tensor_norm: Clip each gradient by its own norm, and skip the step if one is not finite. None or 0 is off.
        ema_decay: Keep a float32 moving average of the parameters, with this decay.
        rounding: How bfloat16 is stored: `"auto"` or `"stochastic"`, `"kahan"`, or `"nearest"` as in torch.
        state_dtype: The moments' dtype, or its name: float32 or bfloat16, or for Adam int8.
        seed: The seed of the stochastic rounding.
        fused_unscale: Unscale, and skip on overflow, inside the step. If false, a GradScaler does both.
        process_group: Sum the squares for `max_grad_norm` over these ranks, whose shards look like plain tensors.
    """

    max_grad_norm: float | None
    max_tensor_norm: float | None
    ema_decay: float | Tensor | None
    rounding: str
    state_dtype: torch.dtype | str | None
    seed: int
    fused_unscale: bool
    process_group: "torch.distributed.ProcessGroup | None"


# max_tensor_norm is a key only where it is set: a distributed checkpoint must have every key that the groups have.
_GROUP_DEFAULTS = {"max_grad_norm": None, "ema_decay": None, "rounding": "auto", "state_dtype": None, "seed": 0}


@dataclasses.dataclass(frozen=True)
class _Ranks:
    """A process group cannot be copied, so a copy of the optimizer shares it."""

    group: "torch.distributed.ProcessGroup"

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Ranks":
        return self


class RuleOptimizer(FusedOptimizer, EmaAccess):
    """A subclass names its rule, and reads that rule's settings from a parameter group."""

    _rule: ClassVar[Rule]
    _state_dtypes: ClassVar[tuple[torch.dtype, ...]] = (torch.float32, torch.bfloat16)
    _is_in_backward = False
    _has_stepped_in_backward = False
    _ranks: _Ranks | None = None
    _has_compared_norms = False
    _was_made_blank = False  # and nothing has been loaded since

    def __init__(self, params: ParamsT, defaults: ParamGroup, **options: Unpack[SharedOptions]) -> None:
        if unknown := options.keys() - SharedOptions.__annotations__.keys():
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {min(unknown)!r}")
        given: dict[str, Any] = dict(options)
        fused_unscale, process_group = given.pop("fused_unscale", False), given.pop("process_group", None)
        defaults = defaults | _GROUP_DEFAULTS | {name: value for name, value in given.items() if value is not None}
        self._check_defaults(_options.plain(defaults))
        if process_group is not None:
            if not isinstance(process_group, torch.distributed.ProcessGroup):
                raise ArgumentError(f"process_group is {process_group!r}; expected a ProcessGroup that has this rank")
            self._ranks = _Ranks(process_group)
        super().__init__(params, defaults, fused_unscale)
        self._maybe_blank = []
        # A dict, because torch.compile loses assignments to an optimizer's attributes.
        self._last_step: dict[str, Tensor | None] = dict.fromkeys(Report._fields)
        self._skips = _skips.SkippedSteps()

    @property
    def grad_norm(self) -> Tensor | None:
        """This is the last step's gradient norm, before clipping, on the device. It is None without `max_grad_norm`."""
        return self._last_step["grad_norm"]

    @property
    def step_skipped(self) -> Tensor | None:
        """This says whether the last step was skipped, on the device. It is None if that step had no gradients."""
        return self._last_step["skipped"]

    def _settings(self, group: ParamGroup) -> dict[str, Scheduled]:
        """Returns the rule's own settings, and any shared ones that are not simply the group's."""
        raise NotImplementedError

    def _checked_settings(self, group: ParamGroup) -> Group:
        """It is called on every step too, since schedulers and users write to the groups."""
        return _options.checked_settings(group, self._rule, self._settings(group), self._state_dtypes)

    def _check_defaults(self, defaults: ParamGroup) -> None:
        self._checked_settings(defaults)

    def _check_group(self, group: ParamGroup) -> None:
        self._checked_settings(group)
        self._refuse_unseen_shards(group)

    def _refuse_unseen_shards(self, group: ParamGroup) -> None:
        if group["max_grad_norm"] and self._ranks is None and shards.world_size() > 1:
            reason = "The norm would be that of one rank's shards, unless you pass the process_group that holds them"
            shards.refuse_fsdp1(group["params"], "max_grad_norm", reason)
        if group.get("max_tensor_norm"):
            shards.refuse_fsdp1(group["params"], "max_tensor_norm", "A norm would be that of one rank's shard")

    def _loaded_options(self, own: ParamGroup, saved: ParamGroup) -> ParamGroup:
        """Saved options replace the constructor's, unless they are shared ones that were off."""
        were_off = [name for name in ("max_grad_norm", "max_tensor_norm") if not saved.get(name)]
        were_off += [name for name in ("ema_decay", "state_dtype") if saved.get(name) is None]
        options = own | saved | {name: own[name] for name in were_off if own.get(name) is not None}
        return options | {"rounding": _left_behind.without_contents(options["rounding"])}

    def _loaded_state(self, name: str, saved: dict[str, Any], param: Tensor, group: ParamGroup) -> dict[str, Any]:
        required = _state.required_keys(self._rule, param)
        # Zero moments under a late step count would give updates of many times the learning rate.
        if saved.keys() & set(required):
            _checkpoints.check_keys(name, saved, required)
        state = _state.loaded(self._rule.state, _state.Saved(name, saved), param, group)
        _blank_state.refuse_blank_moments(name, state)
        return state

    def _loaded_groups(self, groups: list[ParamGroup], checkpoint: dict[str, Any]) -> list[ParamGroup]:
        for own, saved, loaded in zip(self.param_groups, checkpoint["param_groups"], groups, strict=True):
            members = []
            for param, key in zip(own["params"], saved["params"], strict=True):
                state = checkpoint["state"].get(key) or {}
                members.append(_left_behind.Loading(param, own=self.state.get(param, {}), saved=state))
                # In a checkpoint of ours, state that has none of the rule's keys is the user's own notes.
                if state and "rounding" not in saved:
                    self._check_foreign_state(_checkpoints.state_name(key), state, param)
            if _checkpoints.MISPLACED not in saved:
                self._check_that_all_arrived(own, loaded, members)
            _left_behind.check_contents(saved.get("rounding"), saved)
        return groups

    def _check_foreign_state(self, name: str, saved: dict[str, Any], param: Tensor) -> None:
        _checkpoints.check_keys(name, saved, _state.required_keys(self._rule, param))

    def _check_that_all_arrived(
        self, own: ParamGroup, loaded: ParamGroup, members: Sequence[_left_behind.Loading]
    ) -> None:
        """Checks a group that torch's own planner may have filled in."""
        _left_behind.check_state(self._rule, own, loaded, members)

    def _take_loaded_state(self, state: dict[Tensor, dict[str, Any]]) -> None:
        super()._take_loaded_state(state)
        self._maybe_blank = [param for param, own in state.items() if _blank_state.has_blank_average(own)]
        self._was_made_blank = False

    @property
    def _is_blank(self) -> bool:
        """Says whether the state was made only for a distributed load to write into."""
        return self._was_made_blank and bool(self._maybe_blank)

    def _undo_refused_load(self) -> None:
        if self._is_blank:
            _blank_state.make_blank(self.state.values())

    def state_dict(self) -> dict[str, Any]:
        """Returns the state and the options, as torch does. The result loads under `weights_only=True`.

        Raises:
            RuntimeError: Inside `swap_ema()`, where the rest of a checkpoint would hold the averages for weights.
        """
        self._refuse_if_swapped("state_dict()")
        checkpoint = super().state_dict()
        for group in checkpoint["param_groups"]:
            if group["state_dtype"] is not None:  # torch's distributed state dicts cannot gather or offload a dtype
                group["state_dtype"] = dtype_name(group["state_dtype"])
            if group.get("max_tensor_norm"):
                group["rounding"] = _left_behind.with_contents(group["rounding"], ["max_tensor_norm"])
        return checkpoint

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_if_swapped("pickle or deepcopy")
        return super().__getstate__() | {"_maybe_blank": list(self._maybe_blank), "_ranks": self._ranks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._maybe_blank = []
        super().__setstate__(state)
        self._last_step = dict.fromkeys(Report._fields)
        self._skips = _skips.SkippedSteps()
        for options in (self.defaults, *self.param_groups):
            options.pop("ema_started", None)  # release 0.2 saved it
        # A group added after loading must share the loaded limit.
        self.defaults["max_grad_norm"] = self.param_groups[0]["max_grad_norm"]

    def _fill_state(self, param: Tensor, group: ParamGroup, state: dict[str, Any]) -> None:
        _state.fill(self._rule.state, param, group, state)

    def _init_group(self) -> None:
        """Fills in missing state. torch.compile runs a method of this name eagerly, so one graph serves all steps."""
        for group in self.param_groups:
            for index, param in enumerate(group["params"]):
                if param.grad is not None:
                    check_tensor(f"the gradient of params[{index}]", param.grad)
                    check_parameter("a parameter", param)
                    memory.check_copyable("a parameter", param, written=True)
                    self._fill_state(param, group, self.state[param])
        if self._must_compare_norms():  # here, since a compiled step cannot
            grads = [param.grad for group in self.param_groups for param in group["params"] if param.grad is not None]
            if grads and not shards.any_distributed(grads):
                self._compare_norms(sum_of_squares(grads, None))

    def _must_compare_norms(self) -> bool:
        if self._has_compared_norms or self._ranks is not None:
            return False
        return bool(self._max_grad_norm()) and shards.world_size() > 1 and not is_dry_run()

    def _compare_norms(self, squares: Tensor) -> None:
        # Parts of a model could agree on a norm of zero, or on an overflow, so a later step is compared instead.
        if memory.parts(squares) and 0 < (norm := math.sqrt(squares.item())) < math.inf:
            _replicas.compare(norm)
            self._has_compared_norms = True

    def _lists_of(self, chosen: _lists.Active, states: list[dict[str, Any]]) -> tuple[Lists, Entries]:
        """Raises KeyError if any state is missing."""
        return _lists.gathered(self._rule.state, chosen, states), chosen.entries

    def _needed_whole(self, lists: Lists, entries: Entries) -> list[int]:
        """Returns the places of the sharded parameters that a rank cannot step by its own shard."""
        return []

    def _gather(self, only: Collection[int] | None) -> tuple[Lists, Entries]:
        if torch.compiler.is_compiling():
            self._init_group()
        active = _lists.active(self._rule, self.param_groups, only)
        try:
            return self._lists_of(active, _lists.states_of(active.params, self.state))
        except KeyError:  # cheaper than looking for missing state on every step
            self._init_group()
            return self._lists_of(active, _lists.states_of(active.params, self.state))

    def _max_grad_norm(self) -> float | None:
        limits = [group["max_grad_norm"] or None for group in self.param_groups]
        if any(limit != limits[0] for limit in limits):
            raise ArgumentError(f"the groups have max_grad_norm {limits}; expected one value, as it covers them all")
        return limits[0]

    @contextlib.contextmanager
    def step_in_backward(self, bucket_bytes: int = 2**28, *, gradients_are_final: bool = False) -> Iterator[None]:
        """Makes a `backward()` inside the `with` block also do the work of `step()` and `zero_grad()`.

        A bucket with a gradient that is not finite is skipped, and `step_skipped` is then true. After an exception in
        backward, the buckets that were full have been stepped, and the rest have not.

        Args:
            bucket_bytes: Whenever this many bytes of gradients have arrived, their parameters are stepped and they are
                freed. A sharded gradient counts whole.
            gradients_are_final: In a job of several ranks, says that nothing reduces the plain parameters' gradients.

        Raises:
            ArgumentError: With `max_grad_norm`, a `GradScaler`, FSDP1, or what may be DDP, before anything is written.
                Also if a gradient is clipped or read inside the block.
            RuntimeError: If a parameter gets a second gradient or is read after its step, if `step()` is called inside
                the block, or after a run of skipped steps.
        """
        check_number("bucket_bytes", bucket_bytes)
        self._refuse_in_backward("step_in_backward()")
        if self._max_grad_norm() is not None:
            raise ArgumentError(
                "step_in_backward() cannot be used with max_grad_norm: clipping needs every gradient before any "
                "update. Use max_tensor_norm"
            )
        params = [param for group in self.param_groups for param in group["params"]]
        _backward_checks.refuse_unreduced_gradients(params, gradients_are_final)
        with _in_backward.as_one_step(self, params), contextlib.ExitStack() as stack:
            # Copies, so that every bucket has the same settings even if a scheduler runs inside the block.
            groups = [snapshot(group) for group in self._begin_step()]
            self._last_step.update(dict.fromkeys(Report._fields))
            stack.callback(setattr, self, "_is_in_backward", False)
            self._is_in_backward = True
            step = functools.partial(self._step_bucket, groups)
            stack.enter_context(_in_backward.Buckets(params, step, bucket_bytes).collecting())
            if not self._has_stepped_in_backward:
                stack.enter_context(_backward_checks.CheckTheGraph(params))
            yield
        self._has_stepped_in_backward = self._has_stepped_in_backward or self.step_skipped is not None
        if self._skips.ends_a_run(self.step_skipped):
            raise RuntimeError(
                f"step_in_backward() skipped {_skips.RUN} steps in a row, in whole or in part, since their gradients "
                "were not finite"
            )

    def _step_bucket(self, groups: Sequence[Group], numbers: Collection[int]) -> None:
        """A limit of infinity clips nothing, and keeps an overflow from reaching the weights."""
        self._refuse_if_swapped("backward(), which steps,")
        skipped = self._step(groups, Control(max_norm=math.inf), only=numbers).skipped
        earlier = self._last_step["skipped"]
        if earlier is not None and skipped is not None:
            skipped = earlier | skipped.to(earlier.device)
        self._last_step["skipped"] = skipped

    def _refuse_in_backward(self, call: str) -> None:
        if self._is_in_backward:
            raise RuntimeError(f"{call} was called inside step_in_backward(), which takes the step itself")

    def _begin_step(self) -> list[Group]:
        self._refuse_if_swapped("step()")
        groups = [self._checked_settings(group) for group in self.param_groups]
        for group in self.param_groups:
            self._refuse_unseen_shards(group)
        if self._maybe_blank:
            _blank_state.start([(param, self.state.get(param, {})) for param in self._maybe_blank])
            self._maybe_blank.clear()
        return groups

    def _update(self, scaling: LossScaling) -> None:
        """The gradients are left as they are."""
        self._refuse_in_backward("step()")
        groups, is_eager = self._begin_step(), not torch.compiler.is_compiling()
        makes_blank_state = is_eager and not self.state and _blank_state.step_learns_nothing(self.param_groups)
        if makes_blank_state:  # Adafactor's relative rate is not zero, and would decay the weights
            groups = [self._checked_settings(group | {"weight_decay": 0.0}) for group in self.param_groups]
        control = Control(
            max_norm=float(self._max_grad_norm() or 0), grad_scale=scaling.grad_scale, found_inf=scaling.found_inf
        )
        report = self._step(groups, control, ranks=self._ranks)
        self._last_step["skipped"], self._last_step["grad_norm"] = report.skipped, report.grad_norm
        if makes_blank_state:
            _blank_state.make_blank(self.state.values())
            self._maybe_blank.extend(self.state)
            self._was_made_blank = True
        # A scaler skips on purpose, until it has found its scale.
        if is_eager and scaling.found_inf is None and self._clips() and self._skips.ends_a_run(report.skipped):
            warnings.warn(
                f"fused_ops: {_skips.RUN} steps in a row were skipped, since their gradients were not finite",
                stacklevel=2,
            )

    def _clips(self) -> bool:
        return any(group["max_grad_norm"] or group.get("max_tensor_norm") for group in self.param_groups)

    def _with_norms(self, grads: Sequence[Tensor], control: Control, ranks: _Ranks | None) -> Control:
        """Returns the control with the norms that its clipping needs."""
        squares, norms = None, None
        if grads and any(group.get("max_tensor_norm") for group in self.param_groups):
            norms = norms_of_whole_tensors(grads)
            norms = norms if control.grad_scale is None else norms / control.grad_scale.to(norms.device).reshape(())
            squares = norms.square().sum()
        elif grads and control.max_norm:
            squares = (global_sum_of_squares if shards.any_distributed(grads) else sum_of_squares)(
                grads, control.grad_scale
            )
        if squares is not None and not torch.compiler.is_compiling() and self._must_compare_norms():
            self._compare_norms(squares)
        if control.max_norm and ranks is not None:  # a rank that has no gradients takes part too
            own = torch.zeros((), dtype=torch.float32, device="cpu") if squares is None else squares
            squares = shards.summed_over_group(ranks.group, own)
        max_norm = control.max_norm or (0.0 if squares is None else math.inf)
        return Control(True, max_norm, squares, norms, control.grad_scale, control.found_inf)

    def _step(
        self,
        groups: Sequence[Group],
        control: Control,
        only: Collection[int] | None = None,
        ranks: _Ranks | None = None,
    ) -> Report:
        """`only` has the numbers of the parameters to step."""
        lists, entries = self._gather(only)
        params, reports_norm = lists["params"], bool(control.max_norm)
        is_sharded = shards.any_distributed(params)
        if is_sharded:
            lists = {**lists, "grads": list(map(shards.placed_like, lists["grads"], params))}
        control = self._with_norms(lists["grads"], control, ranks)
        if not params:
            return Report(grad_norm=None if control.squares is None else control.squares.sqrt())

        skipped = torch.empty((), dtype=torch.bool, device=shards.local(params[0]).device)
        grad_norm = torch.empty_like(skipped, dtype=torch.float32) if reports_norm else None
        report = Report(skipped=skipped, grad_norm=grad_norm)
        if is_sharded:
            ShardedStep(self._rule, lists, entries, groups, control, report).run(self._needed_whole(lists, entries))
        else:
            step_(self._rule, lists, entries, groups, control, report)
        return report
