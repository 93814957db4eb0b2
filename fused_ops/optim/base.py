"""The base of every optimizer. It keeps the groups and the state, and turns them into a step."""

import math
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar, TypedDict

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fused_ops import torch_internals
from fused_ops.checks import FLOATS, check_dtype, check_tensor, dtype_name
from fused_ops.errors import ArgumentError
from fused_ops.ops import shards
from fused_ops.ops.list_norms.squares import sum_of_squares
from fused_ops.optim import blank_state, checkpoints, clipping
from fused_ops.optim.checkpoints import Loader
from fused_ops.optim.clipping import SKIPS_IN_A_RUN, Ranks, SkippedSteps
from fused_ops.optim.groups import Group, ParamGroup, Scheduled, checked_settings, fingerprint, with_plain_values
from fused_ops.optim.rule import Rule, Step
from fused_ops.optim.sharded import take_sharded_step
from fused_ops.optim.state import add_state, fill_state, states_of, step_without_state
from fused_ops.optim.step import take_step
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


def check_parameter(name: str, tensor: Tensor) -> None:
    check_tensor(name, tensor)
    check_dtype(name, tensor.dtype, FLOATS)


def _is_frozen(param: Tensor) -> bool:
    """Returns whether it can never be stepped. A plain float tensor may yet be given a gradient by hand."""
    could_be_stepped = (param.is_floating_point() or param.is_complex()) and param.element_size() > 1
    return not param.requires_grad and (isinstance(param, torch.nn.Parameter) or not could_be_stepped)


class FusedOptimizer(torch.optim.Optimizer):
    """A subclass names its rule, and reads that rule's settings from a parameter group."""

    _rule: ClassVar[Rule]
    _loader: ClassVar[type[Loader]] = Loader
    _state_dtypes: ClassVar[tuple[torch.dtype, ...]] = (torch.float32, torch.bfloat16)
    # max_tensor_norm is a key only where it is set: a distributed checkpoint must have every key that the groups have.
    _shared_defaults: ClassVar[ParamGroup] = {
        "max_grad_norm": None,
        "ema_decay": None,
        "rounding": "auto",
        "state_dtype": None,
        "seed": 0,
    }

    _fused_unscale = False  # it suits the trainer in use, so it is no group option and is not in a state dict
    _ranks: Ranks | None = None
    _has_compared_norms = False
    _was_made_blank = False  # and nothing has been loaded since
    _is_swapped = False  # inside swap_ema()
    _is_in_backward = False  # inside step_in_backward()

    def __init__(self, params: ParamsT, defaults: ParamGroup, **options: Unpack[SharedOptions]) -> None:
        if unknown := options.keys() - SharedOptions.__annotations__.keys():
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {min(unknown)!r}")
        given: dict[str, Any] = dict(options)
        fused_unscale, process_group = given.pop("fused_unscale", False), given.pop("process_group", None)
        shared = self._shared_defaults | {name: value for name, value in given.items() if value is not None}
        self._check_defaults(with_plain_values(defaults | shared))
        if process_group is not None:
            if not isinstance(process_group, torch.distributed.ProcessGroup):
                raise ArgumentError(f"process_group is {process_group!r}; expected a ProcessGroup that has this rank")
            self._ranks = Ranks(process_group)
        if fused_unscale not in (True, False):
            raise ArgumentError(f"fused_unscale is {fused_unscale!r}; expected True or False")
        self._fused_unscale = bool(fused_unscale)
        super().__init__(params, with_plain_values(defaults | shared))
        self._forget_steps()

    def _forget_steps(self) -> None:
        self._maybe_blank: list[Tensor] = []  # the parameters whose state `blank_state` may describe
        # A dict, because torch.compile loses assignments to an optimizer's attributes.
        self._last_step: dict[str, Tensor | None] = {"skipped": None, "grad_norm": None}
        self._skips = SkippedSteps()
        self._last_settings: dict[bytes, Group] = {}  # by the fingerprints of their options

    @property
    def grad_norm(self) -> Tensor | None:
        """This is the last step's gradient norm, before clipping, on the device. It is None without `max_grad_norm`."""
        return self._last_step["grad_norm"]

    @property
    def step_skipped(self) -> Tensor | None:
        """This says whether the last step was skipped, on the device. It is None if that step had no gradients.

        `AccumulatingAdam` decides that on the host, so there it is always None.
        """
        return self._last_step["skipped"]

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Tells scalers and trainers whether the step itself unscales."""
        return self._fused_unscale

    # Parameter groups

    def _settings(self, group: ParamGroup) -> dict[str, Scheduled]:
        """Returns the rule's own settings, and any shared ones that are not simply the group's."""
        raise NotImplementedError

    def _in_force(self, group: ParamGroup) -> ParamGroup:
        """Returns the options that a step obeys. A rule that lacks some shared options gives those as switched off."""
        return group

    def _checked_settings(self, group: ParamGroup) -> Group:
        """Returns the group's settings, from its options alone."""
        return checked_settings(self._in_force(group), self._rule.settings, self._settings(group), self._state_dtypes)

    def _current_settings(self) -> list[Group]:
        """Returns each group's settings. Schedulers and users write to the groups, so any change is checked again."""
        if torch.compiler.is_compiling():
            return [self._checked_settings(group) for group in self.param_groups]
        earlier, self._last_settings, groups = self._last_settings, {}, []
        for group in self.param_groups:
            key = fingerprint(group)
            groups.append(earlier[key] if key in earlier else self._checked_settings(group))
            if key is not None:
                self._last_settings[key] = groups[-1]
        return groups

    def _check_defaults(self, defaults: ParamGroup) -> None:
        self._checked_settings(defaults)

    def _check_group(self, group: ParamGroup) -> None:
        self._checked_settings(group)
        clipping.refuse_unseen_shards(self._in_force(group), self._ranks)

    def add_param_group(self, param_group: ParamGroup) -> None:
        """Adds a group of parameters, as torch does.

        Args:
            param_group: Its `params`, and the options in which it differs from the optimizer's defaults.

        Raises:
            ArgumentError: If an option or a parameter is faulty. The group is then not added.
        """
        super().add_param_group(param_group)
        try:
            param_group.update(with_plain_values(param_group))
            if param_group.get("fused_unscale", self._fused_unscale) != self._fused_unscale:
                raise ArgumentError("fused_unscale is set in a group; expected it as an argument of the optimizer")
            if "process_group" in param_group:
                raise ArgumentError("process_group is set in a group; expected it as an argument of the optimizer")
            self._check_group(param_group)
            for index, param in enumerate(param_group["params"]):
                if not _is_frozen(param):  # a quantised model has such weights, in any dtype
                    check_parameter(f"params[{index}]", param)
            if len(set(param_group["params"])) != len(param_group["params"]):
                raise ArgumentError("a parameter appears twice in one group; expected each once")
        except ArgumentError:
            self.param_groups.pop()
            raise

    # The step

    def step(self, closure: Callable[[], Any] | None = None, **from_scaler: Any) -> Any:
        """Updates every parameter that has a gradient.

        Args:
            closure: Computes the loss and its gradients afresh.
            **from_scaler: For torch_npu's GradScaler, which passes itself as `grad_scaler`.

        Returns:
            What the closure returned, or None.

        Raises:
            ArgumentError: If an option is out of range, or a gradient or the state does not suit its parameter.
            RuntimeError: If it is called inside `swap_ema()` or `step_in_backward()`.
        """
        # Not a named parameter: torch's scaler would see it, and switch to that slower protocol too.
        scaler = from_scaler.pop("grad_scaler", None)
        if from_scaler:
            raise TypeError(f"step() got an unexpected keyword argument {next(iter(from_scaler))!r}")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._update(*self._loss_scaling(scaler))
        return loss

    def _loss_scaling(self, scaler: Any) -> tuple[Tensor | None, Tensor | None]:
        """Returns the scale that is still on the gradients, and whether they have overflowed, as a scaler says."""
        if scaler is None:  # torch's scaler sets these for the length of a step
            return getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        # torch_npu's scaler must do the unscaling, since that is how it learns of an overflow.
        if not torch_internals.has_unscaled(scaler, self):
            scaler.unscale_(self)
        overflowed = torch_internals.has_overflowed(scaler, self)
        return None, torch.tensor(float(overflowed), dtype=torch.float32, device="cpu")

    def _update(self, grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
        """Steps every parameter that has a gradient, and leaves the gradients as they are."""
        self._refuse_in_backward("step()")
        groups, is_eager = self._begin_step(), not torch.compiler.is_compiling()
        makes_blank_state = is_eager and not self.state and blank_state.step_learns_nothing(self.param_groups)
        if makes_blank_state:  # Adafactor's relative rate is not zero, and would decay the weights
            groups = [self._checked_settings(group | {"weight_decay": 0.0}) for group in self.param_groups]
        max_norm = float(self._max_grad_norm() or 0)
        step = self._gather(groups)
        step.max_norm, step.grad_scale, step.found_inf = max_norm, grad_scale, found_inf
        self._take(step, self._ranks)
        self._last_step["skipped"], self._last_step["grad_norm"] = step.skipped, step.grad_norm
        if makes_blank_state:
            blank_state.make_blank(self.state.values())
            self._maybe_blank.extend(self.state)
            self._was_made_blank = True
        # A scaler skips on purpose, until it has found its scale.
        if is_eager and found_inf is None and step.max_norm and self._skips.ends_a_run(step.skipped):
            warnings.warn(
                f"fused_ops: {SKIPS_IN_A_RUN} steps in a row were skipped, since their gradients were not finite",
                stacklevel=2,
            )

    def _begin_step(self) -> list[Group]:
        """Checks that a step may be taken, and returns each group's settings."""
        self._refuse_if_swapped("step()")
        groups = self._current_settings()
        for group in self.param_groups:
            clipping.refuse_unseen_shards(self._in_force(group), self._ranks)
        if self._maybe_blank:
            blank_state.start([(param, self.state.get(param, {})) for param in self._maybe_blank])
            self._maybe_blank.clear()
        return groups

    def _gather(self, groups: Sequence[Group], only: Collection[int] | None = None) -> Step:
        """Returns a step of the parameters that have gradients. `only` narrows them down, by their numbers."""
        if torch.compiler.is_compiling():
            self._init_group()
        step = step_without_state(self._rule, self.param_groups, groups, only)
        if not self._add_state(step, states_of(step.lists["params"], self.state)):
            self._init_group()
            if not self._add_state(step, states_of(step.lists["params"], self.state)):
                raise ArgumentError("a parameter's state lacks a key that cannot be made anew; expected all or none")
        return step

    def _add_state(self, step: Step, states: Sequence[dict[str, Any]]) -> bool:
        """Adds the lists of the entries' state to the step. Returns False if some state has yet to be made."""
        return add_state(step, self._rule.state, states)

    def _fill_state(self, param: Tensor, group: ParamGroup, state: dict[str, Any]) -> None:
        fill_state(self._rule.state, param, group, state)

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

    def _take(self, step: Step, ranks: Ranks | None) -> None:
        """Works out the norms that the step clips by, takes it, and leaves its results in it."""
        params, reports_norm = step.lists["params"], bool(step.max_norm)
        is_sharded = shards.any_distributed(params)
        if is_sharded:
            step.lists["grads"] = list(map(shards.placed_like, step.lists["grads"], params))
        self._add_norms(step, ranks)
        if not params:
            step.grad_norm = None if step.squares is None else step.squares.sqrt()
            return
        if step.count_steps:
            step.skipped = torch.empty((), dtype=torch.bool, device=shards.local(params[0]).device)
            step.grad_norm = torch.empty_like(step.skipped, dtype=torch.float32) if reports_norm else None
        if is_sharded:
            take_sharded_step(step, self._needed_whole(step))
        else:
            take_step(step)

    def _needed_whole(self, step: Step) -> list[int]:
        """Returns the sharded entries that a rank cannot step by its own shard."""
        return []

    def _refuse_in_backward(self, call: str) -> None:
        if self._is_in_backward:
            raise RuntimeError(f"{call} was called inside step_in_backward(), which takes the step itself")

    def _refuse_if_swapped(self, call: str) -> None:
        if self._is_swapped:
            raise RuntimeError(
                f"{call} was called inside swap_ema(), while the model holds the averages in place of its weights"
            )

    # Clipping

    def _max_grad_norm(self) -> float | None:
        limits = [self._in_force(group)["max_grad_norm"] or None for group in self.param_groups]
        if any(limit != limits[0] for limit in limits):
            raise ArgumentError(f"the groups have max_grad_norm {limits}; expected one value, as it covers them all")
        return limits[0]

    def _add_norms(self, step: Step, ranks: Ranks | None) -> None:
        """Gives the step the norms that its clipping needs. If it clips at all, its `max_norm` is then above zero."""
        clips_each = any(self._in_force(group).get("max_tensor_norm") for group in self.param_groups)
        if step.lists["grads"] and (clips_each or step.max_norm):
            clipping.add_norms(step, of_each_tensor=clips_each)
        if step.squares is not None and not torch.compiler.is_compiling() and self._must_compare_norms():
            self._compare_norms(step.squares)
        if step.max_norm and ranks is not None:  # a rank that has no gradients takes part too
            own = torch.zeros((), dtype=torch.float32, device="cpu") if step.squares is None else step.squares
            step.squares = shards.summed_over_group(ranks.group, own)
        if step.squares is not None and not step.max_norm:
            step.max_norm = math.inf

    def _must_compare_norms(self) -> bool:
        if self._has_compared_norms or self._ranks is not None:
            return False
        return bool(self._max_grad_norm()) and shards.world_size() > 1 and not is_dry_run()

    def _compare_norms(self, squares: Tensor) -> None:
        # Parts of a model could agree on a norm of zero, or on an overflow, so a later step is compared instead.
        if memory.parts(squares) and 0 < (norm := math.sqrt(squares.item())) < math.inf:
            clipping.compare_with_other_ranks(norm)
            self._has_compared_norms = True

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """Returns the state and the options, as torch does.

        The result loads under `weights_only=True`, even if a scheduler wrote numpy's numbers.

        Raises:
            RuntimeError: Inside `swap_ema()`, where the rest of a checkpoint would hold the averages for weights.
        """
        self._refuse_if_swapped("state_dict()")
        for group in self.param_groups:
            group.update(with_plain_values(group))
            for param in group["params"]:
                for key, value in self.state.get(param, {}).items():
                    if isinstance(value, Tensor) and value.layout == torch.strided:
                        memory.check_copyable(f"a parameter's {key}", value)
        checkpoint = super().state_dict()
        self._encode_options(checkpoint["param_groups"])
        return checkpoint

    def _encode_options(self, saved_groups: list[ParamGroup]) -> None:
        """Gives the groups of a new checkpoint the form that a distributed one needs."""
        for group in saved_groups:
            if group["state_dtype"] is not None:  # torch's distributed state dicts cannot gather or offload a dtype
                group["state_dtype"] = dtype_name(group["state_dtype"])
            if group.get("max_tensor_norm"):
                group["rounding"] = checkpoints.with_contents(group["rounding"], ["max_tensor_norm"])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads as torch does, but state keeps its own dtypes, and options that the checkpoint lacks keep their values.

        Args:
            state_dict: From `state_dict()` of one of our optimizers, or of its counterpart in torch, transformers or
                bitsandbytes.

        Raises:
            ArgumentError: If the checkpoint is foreign, incomplete or damaged. The optimizer is then left as it was.
        """
        checkpoints.check_keys("the checkpoint", state_dict, ())
        loader = self._loader(self, self._rule, is_blank=self._is_blank)
        # As hooks, so that the user's own pre-hooks come before, and post-hooks after.
        with (
            self.register_load_state_dict_pre_hook(lambda _, checkpoint: loader.read(checkpoint, self._check_group)),
            self.register_load_state_dict_post_hook(lambda _: self._take_loaded_state(loader.state), prepend=True),
            torch.no_grad(),
        ):
            try:
                super().load_state_dict(state_dict)
            except ArgumentError:
                if self._is_blank:  # a distributed load has written into the state already
                    blank_state.make_blank(self.state.values())
                raise

    @property
    def _is_blank(self) -> bool:
        """Says whether the state was made only for a distributed load to write into."""
        return self._was_made_blank and bool(self._maybe_blank)

    def _take_loaded_state(self, state: dict[Tensor, dict[str, Any]]) -> None:
        self.state.update(state)
        self._maybe_blank = [param for param, own in state.items() if blank_state.has_blank_average(own)]
        self._was_made_blank = False

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_if_swapped("pickle or deepcopy")
        return super().__getstate__() | {
            "_step_supports_amp_scaling": self._fused_unscale,
            "_maybe_blank": list(self._maybe_blank),
            "_ranks": self._ranks,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores a pickled optimizer. torch also calls it to load a state dict."""
        self._forget_steps()
        self._fused_unscale = state.pop("_step_supports_amp_scaling", self._fused_unscale)
        super().__setstate__(state)
        for options in (self.defaults, *self.param_groups):
            options.pop("ema_started", None)  # release 0.2 saved it
        if "max_grad_norm" in self._shared_defaults:  # a group added after loading must share the loaded limit
            self.defaults["max_grad_norm"] = self.param_groups[0]["max_grad_norm"]
