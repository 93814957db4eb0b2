"""Adam, AdamW and AdamW8bit."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_ops.abi.adam import Lists
from fused_ops.checks import check_number, check_tensor
from fused_ops.errors import ArgumentError
from fused_ops.ops import shards
from fused_ops.ops.adam.dispatch import adam_step_
from fused_ops.ops.adam.groups import Group, snapshot
from fused_ops.ops.adam.records import Control, Entries, Report
from fused_ops.ops.list_norms.squares import global_sum_of_squares, sum_of_squares
from fused_ops.optim import (
    _adam_lists,
    _adam_state,
    _backward_checks,
    _blank_state,
    _coded_state,
    _in_backward,
    _options,
    _sharded_step,
)
from fused_ops.optim._base import FusedOptimizer
from fused_ops.optim._ema import EmaAccess
from fused_ops.optim._loss_scaling import LossScaling
from fused_ops.optim._options import ParamGroup

_Betas = tuple[float | Tensor, float | Tensor]


@dataclasses.dataclass(frozen=True)
class _Ranks:
    """A process group cannot be copied, so a copy of the optimizer shares it."""

    group: "torch.distributed.ProcessGroup"

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Ranks":
        return self


class Adam(FusedOptimizer, EmaAccess):
    """`torch.optim.Adam` in two launches a step, with its arguments and state layout, and more options.

    Args:
        params: Parameters of any shapes in float32, float16 or bfloat16, or dicts that define groups of them.
        lr: The learning rate: a number, or a tensor of one element.
        betas: The decays of the two moments.
        eps: Added to the root of the second moment.
        weight_decay: The L2 penalty, which is added to the gradient unless it is decoupled.
        amsgrad: Divide by the largest second moment so far.
        foreach: Accepted, and changes nothing.
        maximize: Step along the gradient, not against it.
        capturable: Accepted, and changes nothing.
        differentiable: Must be false.
        fused: Accepted, and changes nothing.
        decoupled_weight_decay: Decay the weights as AdamW does.
        max_grad_norm: Clip the norm of all gradients together, and skip the step if it is not finite. None or 0 is off.
        ema_decay: Keep a float32 moving average of the parameters, with this decay.
        rounding: How bfloat16 is stored: `"auto"` or `"stochastic"`, `"kahan"`, or `"nearest"` as in torch.
        state_dtype: The moments' dtype: float32, bfloat16, or int8 for about 2.1 bytes a parameter. By default it is
            the parameter's, or float32 beside float16.
        seed: The seed of the stochastic rounding.
        fused_unscale: Unscale, and skip on overflow, inside the step. If false, a GradScaler does both, as for torch's
            default optimizer.
        process_group: Sum the squares for `max_grad_norm` over these ranks, whose shards look like plain tensors.

    Raises:
        ArgumentError: If an option is out of range or unsupported, or a parameter is complex or float64.
    """

    _is_in_backward = False
    _has_stepped_in_backward = False
    _ranks: _Ranks | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: _Betas = (0.9, 0.999),
        eps: float | Tensor = 1e-8,
        weight_decay: float | Tensor = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
        ema_decay: float | Tensor | None = None,
        rounding: str = "auto",
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
        fused_unscale: bool = False,
        process_group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "foreach": foreach,
            "maximize": maximize,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
            "max_grad_norm": max_grad_norm,
            "ema_decay": ema_decay,
            "rounding": rounding,
            "state_dtype": state_dtype,
            "seed": seed,
        }
        _adam_state.checked_settings(_options.plain(defaults))
        if process_group is not None:
            if not isinstance(process_group, torch.distributed.ProcessGroup):
                raise ArgumentError(f"process_group is {process_group!r}; expected a ProcessGroup that has this rank")
            self._ranks = _Ranks(process_group)
        super().__init__(params, defaults, fused_unscale)
        self._maybe_blank = []
        # A dict, because torch.compile loses assignments to an optimizer's attributes.
        self._last_step: dict[str, Tensor | None] = dict.fromkeys(Report._fields)

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm, before clipping, on the device. None without `max_grad_norm`."""
        return self._last_step["grad_norm"]

    @property
    def step_skipped(self) -> Tensor | None:
        """Whether the last step was skipped, on the device. None if it had no gradients."""
        return self._last_step["skipped"]

    def _check_group(self, group: ParamGroup) -> None:
        _adam_state.checked_settings(group)
        _adam_state.refuse_fsdp1_codes(group["params"], group)
        self._refuse_unseen_shards(group)

    def _refuse_unseen_shards(self, group: ParamGroup) -> None:
        if group["max_grad_norm"] and self._ranks is None and shards.world_size() > 1:
            reason = "The norm would be that of one rank's shards, unless you pass the process_group that holds them"
            shards.refuse_fsdp1(group["params"], "max_grad_norm", reason)

    def _loaded_options(self, own: ParamGroup, saved: ParamGroup) -> ParamGroup:
        return _adam_state.loaded_options(own, saved)

    def _loaded_state(self, name: str, saved: dict[str, Any], param: Tensor, group: ParamGroup) -> dict[str, Any]:
        return _adam_state.loaded_state(name, saved, param, group)

    def _loaded_groups(self, groups: list[ParamGroup], checkpoint: dict[str, Any]) -> list[ParamGroup]:
        _adam_state.refuse_foreign_state(checkpoint)
        return groups

    def _take_loaded_state(self, state: dict[Tensor, dict[str, Any]]) -> None:
        super()._take_loaded_state(state)
        self._maybe_blank = [param for param, own in state.items() if _blank_state.has_blank_average(own)]

    def state_dict(self) -> dict[str, Any]:
        """Returns the state and the options, as torch does. The result loads under `weights_only=True`.

        Raises:
            RuntimeError: Inside `swap_ema()`, where the rest of a checkpoint would hold the averages for weights.
        """
        self._refuse_if_swapped("state_dict()")
        for group in self.param_groups:
            for param in group["params"]:
                if _coded_state.has_assigned_floats(self.state.get(param, {})):
                    _coded_state.take_assigned_floats(self.state[param], param, group["eps"])
        checkpoint = super().state_dict()
        for group in checkpoint["param_groups"]:
            group["state_dtype"] = _adam_state.STATE_DTYPE_NAMES.get(group["state_dtype"], group["state_dtype"])
        return checkpoint

    def float_state_dict(self) -> dict[str, Any]:
        """A `state_dict()` that torch's optimizer can load: any 8-bit moments are given as float32.

        Those are new tensors, of 8 bytes a parameter. They are on the CPU, unless the parameter is sharded.
        """
        checkpoint = self.state_dict()
        for own, saved in zip(self.param_groups, checkpoint["param_groups"], strict=True):
            if own["state_dtype"] == torch.int8:
                saved["state_dtype"] = None
            for param, key in zip(own["params"], saved["params"], strict=True):
                if _coded_state.is_coded(checkpoint["state"].get(key, {})):
                    checkpoint["state"][key] = _coded_state.with_floats(checkpoint["state"][key], param)
        return checkpoint

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_if_swapped("pickle or deepcopy")
        return super().__getstate__() | {"_maybe_blank": list(self._maybe_blank), "_ranks": self._ranks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._maybe_blank = []
        super().__setstate__(state)
        self._last_step = dict.fromkeys(Report._fields)
        for options in (self.defaults, *self.param_groups):
            options.pop("ema_started", None)  # release 0.2 saved it
        # A group added after loading must share the loaded limit.
        self.defaults["max_grad_norm"] = self.param_groups[0]["max_grad_norm"]

    def _init_group(self) -> None:
        """Fills in missing state. torch.compile runs a method of this name eagerly, so one graph serves all steps."""
        for group in self.param_groups:
            for index, param in enumerate(group["params"]):
                if param.grad is not None:
                    check_tensor(f"the gradient of params[{index}]", param.grad)
                    _adam_state.fill_state(param, group, self.state[param])

    def _gather(self, only: Collection[int] | None) -> tuple[Lists, Entries]:
        if torch.compiler.is_compiling():
            self._init_group()
        active = _adam_lists.active(self.param_groups, only)
        wants_codes = any(group["state_dtype"] == torch.int8 for group in self.param_groups)
        gather = _adam_lists.of_any_kind if wants_codes or torch.compiler.is_compiling() else _adam_lists.of_floats
        try:
            return gather(active, _adam_lists.states_of(active.params, self.state))
        except KeyError:  # cheaper than looking for missing state on every step
            self._init_group()
            return _adam_lists.of_any_kind(active, _adam_lists.states_of(active.params, self.state))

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
            ArgumentError: With `max_grad_norm`, FSDP1, or what may be DDP, before anything is written.
            RuntimeError: If a parameter gets a second gradient or is read after its step, or `step()` is called inside
                the block.
        """
        check_number("bucket_bytes", bucket_bytes)
        self._refuse_in_backward("step_in_backward()")
        if self._max_grad_norm() is not None:
            raise ArgumentError(
                "step_in_backward() cannot be used with max_grad_norm: clipping needs every gradient before any update"
            )
        params = [param for group in self.param_groups for param in group["params"]]
        _backward_checks.refuse_unreduced_gradients(params, gradients_are_final)
        with _in_backward.as_one_step(self), contextlib.ExitStack() as stack:
            # Copies, so that every bucket has the same settings even if a scheduler runs inside the block.
            groups = [snapshot(group) for group in self._begin_step()]
            self._last_step.update(dict.fromkeys(Report._fields))
            stack.callback(setattr, self, "_is_in_backward", False)
            self._is_in_backward = True
            step = functools.partial(self._step_bucket, groups)
            stack.enter_context(_in_backward.Buckets(params, step, bucket_bytes).collecting())
            if not self._has_stepped_in_backward:
                self._has_stepped_in_backward = True
                stack.enter_context(_backward_checks.WarnIfCompiledWhole(params))
            yield

    def _step_bucket(self, groups: Sequence[Group], numbers: Collection[int]) -> None:
        """A limit of infinity clips nothing, and keeps an overflow from reaching the weights."""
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
        groups = [_adam_state.checked_settings(group) for group in self.param_groups]
        for group in self.param_groups:
            self._refuse_unseen_shards(group)
        if self._maybe_blank:
            _blank_state.start([(param, self.state.get(param, {})) for param in self._maybe_blank])
            self._maybe_blank.clear()
        return groups

    def _update(self, scaling: LossScaling) -> None:
        """The gradients are left as they are."""
        self._refuse_in_backward("step()")
        groups, is_first = self._begin_step(), not torch.compiler.is_compiling() and not self.state
        control = Control(
            max_norm=float(self._max_grad_norm() or 0), grad_scale=scaling.grad_scale, found_inf=scaling.found_inf
        )
        report = self._step(groups, control, ranks=self._ranks)
        self._last_step["skipped"], self._last_step["grad_norm"] = report.skipped, report.grad_norm
        if is_first and _blank_state.step_learns_nothing(self.param_groups):
            _blank_state.make_blank(self.state.values())
            self._maybe_blank.extend(self.state)

    def _step(
        self,
        groups: Sequence[Group],
        control: Control,
        only: Collection[int] | None = None,
        ranks: _Ranks | None = None,
    ) -> Report:
        """`only` has the numbers of the parameters to step."""
        lists, entries = self._gather(only)
        is_sharded = shards.any_distributed(lists.params)
        if is_sharded:
            lists = lists._replace(grads=list(map(shards.placed_like, lists.grads, lists.params)))
        squares = None
        if control.max_norm and lists.params:
            squares = (global_sum_of_squares if is_sharded else sum_of_squares)(lists.grads, control.grad_scale)
        if control.max_norm and ranks is not None:  # a rank that has no gradients takes part too
            own = torch.zeros((), dtype=torch.float32, device="cpu") if squares is None else squares
            squares = shards.summed_over_group(ranks.group, own)
        if not lists.params:
            return Report(grad_norm=None if squares is None else squares.sqrt())

        skipped = torch.empty((), dtype=torch.bool, device=shards.local(lists.params[0]).device)
        grad_norm = None if squares is None else torch.empty_like(skipped, dtype=torch.float32)
        report = Report(skipped=skipped, grad_norm=grad_norm)
        control = control._replace(count_steps=True, squares=squares)
        (_sharded_step.run if is_sharded else adam_step_)(lists, entries, groups, control, report)
        return report


class AdamW(Adam):
    """`torch.optim.AdamW` in two launches a step, with its arguments and state layout, and more options.

    Its methods are those of `Adam`.

    Args:
        params: Parameters of any shapes in float32, float16 or bfloat16, or dicts that define groups of them.
        lr: The learning rate: a number, or a tensor of one element.
        betas: The decays of the two moments.
        eps: Added to the root of the second moment.
        weight_decay: Each step shrinks the weights by this share of the learning rate.
        amsgrad: Divide by the largest second moment so far.
        maximize: Step along the gradient, not against it.
        foreach: Accepted, and changes nothing.
        capturable: Accepted, and changes nothing.
        differentiable: Must be false.
        fused: Accepted, and changes nothing.
        max_grad_norm: Clip the norm of all gradients together, and skip the step if it is not finite. None or 0 is off.
        ema_decay: Keep a float32 moving average of the parameters, with this decay.
        rounding: How bfloat16 is stored: `"auto"` or `"stochastic"`, `"kahan"`, or `"nearest"` as in torch.
        state_dtype: The moments' dtype, as for `Adam`.
        seed: The seed of the stochastic rounding.
        fused_unscale: Unscale, and skip on overflow, inside the step. If false, a GradScaler does both.
        process_group: Sum the squares for `max_grad_norm` over these ranks, whose shards look like plain tensors.
        decoupled_weight_decay: Must be true. It is accepted so that `defaults` can be passed back in.

    Raises:
        ArgumentError: If an option is out of range or unsupported, or a parameter is complex or float64.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: _Betas = (0.9, 0.999),
        eps: float | Tensor = 1e-8,
        weight_decay: float | Tensor = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        ema_decay: float | Tensor | None = None,
        rounding: str = "auto",
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
        fused_unscale: bool = False,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        decoupled_weight_decay: bool = True,
    ) -> None:
        if not decoupled_weight_decay:
            raise ArgumentError("decoupled_weight_decay is False; expected True. For an L2 penalty, use Adam")
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            max_grad_norm=max_grad_norm,
            ema_decay=ema_decay,
            rounding=rounding,
            state_dtype=state_dtype,
            seed=seed,
            fused_unscale=fused_unscale,
            process_group=process_group,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # as torch does, even for a checkpoint of Adam's
            group["decoupled_weight_decay"] = True


class AdamW8bit(AdamW):
    """`AdamW` with `state_dtype=torch.int8`, under the name that trainers look for.

    Args:
        params: As for `AdamW`. Tensors of fewer than 4,096 elements keep float32 moments.
        lr: The learning rate: a number, or a tensor of one element.
        betas: The decays of the two moments.
        eps: Added to the root of the second moment.
        weight_decay: Each step shrinks the weights by this share of the learning rate.
        amsgrad: Must be false.
        state_dtype: Must be `torch.int8`.
        **options: The other keyword arguments of `AdamW`.

    Raises:
        ArgumentError: With `amsgrad` or another `state_dtype`, and wherever `AdamW` does.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: _Betas = (0.9, 0.999),
        eps: float | Tensor = 1e-8,
        weight_decay: float | Tensor = 1e-2,
        amsgrad: bool = False,
        *,
        state_dtype: torch.dtype = torch.int8,
        **options: Any,
    ) -> None:
        if state_dtype != torch.int8:
            raise ArgumentError(f"state_dtype is {state_dtype!r}; expected torch.int8. For another, use AdamW")
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, state_dtype=state_dtype, **options)
