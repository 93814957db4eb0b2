"""Cases of the Adam kernel. Each runs through whichever public function has its options.

The operands say which state there is. The options are "stochastic", "l2", "clip", "scaled" (as under a GradScaler),
"functional" (through `adamw_step_`) and "eps_in_root" (through AccumulatingAdam). A recorded case also names the
dtype of its steps, and "nearest" if only some of it is stochastic. It goes straight to the step under those doors,
which takes every mix of dtypes and options.
"""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
from fused_ops_autotune.cases import accuracy, npu_operators
from fused_ops_autotune.cases.base import FLOATS, Case, ListTrial, Peers, Shapes
from fused_ops_autotune.cases.sampling import Sample
from torch import Tensor
from torch.optim import Optimizer

import fused_ops
from fused_ops import torch_internals
from fused_ops.checks import dtype_name
from fused_ops.ops.list_norms.configs import CHUNK_SQUARES, TOTAL_SQUARES
from fused_ops.optim.adam.configs import UPDATE
from fused_ops.optim.adam.moment_codes import SCALE_LISTS
from fused_ops.optim.adam.rule import ADAM, ONERT_ADAM
from fused_ops.optim.configs import COUNT_STEPS
from fused_ops.optim.groups import group_of
from fused_ops.optim.rule import Step
from fused_ops.optim.step import take_step
from fused_ops.runtime.specs import AnyKernel

SWITCHES = ("stochastic", "l2", "eps_in_root", "nearest")  # that a shapes file may have
_LR = 1e-2
_BETAS = (0.9, 0.999)
_EPS = 1e-8
_DECAY = 0.1
_EMA_DECAY = 0.99
_MAX_NORM = 1.0
_LOSS_SCALE = 4.0
_STEP = 9
_STATE = {"exp_avgs": "exp_avg", "exp_avg_sqs": "exp_avg_sq", "max_exp_avg_sqs": "max_exp_avg_sq"}
_EXTRA_STATE = {"emas": "ema", "compensations": "compensation"}
_Lists = dict[str, list[Tensor]]


def adam_case(workload: str, shapes: Shapes, dtype: str, *options: str, moments: str = "") -> Case:
    """It takes AdamTrial's options, and also "amsgrad", "ema" and "kahan", which add the state that they need."""
    moments = moments or ("float32" if "eps_in_root" in options else dtype)
    operands = {"params": dtype, "grads": dtype, "exp_avgs": moments, "exp_avg_sqs": moments}
    extras = {
        "amsgrad": ("max_exp_avg_sqs", moments),
        "ema": ("emas", "float32"),
        "kahan": ("compensations", "bfloat16"),
    }
    operands |= dict(state for option, state in extras.items() if option in options)
    if moments == "int8":
        operands |= dict.fromkeys(SCALE_LISTS, "float32")
        return Case("adam8", workload, tuple(map(tuple, shapes)), tuple(operands.items()), options)
    labels = options if moments == dtype else (*options, f"{moments}-state")
    return Case("adam", workload, tuple(map(tuple, shapes)), tuple(operands.items()), labels)


def default_adam_case(workload: str, shapes: Shapes, dtype: str, *options: str) -> Case:
    """It has the optimizers' default rounding and moments."""
    if dtype == "bfloat16":
        options = ("stochastic", *options)
    return adam_case(workload, shapes, dtype, *options, moments="float32" if dtype == "float16" else "")


def adam_variants(workload: str, shapes: Shapes) -> list[Case]:
    """Returns cases with every dtype, public function and option of the Adam kernel, and one with all options."""
    everything = ("amsgrad", "ema", "clip", "scaled", "l2")
    variants = [
        *[(dtype, ("functional",), "") for dtype in ("float32", "float16", "bfloat16")],
        ("float16", ("functional", "amsgrad"), ""),
        ("float32", (), ""),
        ("float32", ("clip", "ema"), ""),
        ("float32", everything, ""),
        ("float32", ("stochastic", "amsgrad"), "bfloat16"),
        ("float16", ("scaled", "ema"), "float32"),
        ("float16", ("kahan",), "float32"),
        ("bfloat16", ("stochastic",), ""),
        ("bfloat16", ("stochastic", "clip", "ema"), "float32"),
        ("bfloat16", ("kahan", *everything), ""),
        ("float32", ("eps_in_root",), ""),
        ("bfloat16", ("eps_in_root",), ""),
        ("float32", (), "int8"),
        ("float16", ("scaled", "ema"), "int8"),
        ("bfloat16", (), "int8"),
        ("bfloat16", ("stochastic",), "int8"),
        ("bfloat16", ("kahan", "ema", "clip", "scaled", "l2"), "int8"),
    ]
    return [adam_case(workload, shapes, dtype, *options, moments=moments) for dtype, options, moments in variants]


def recorded_dtypes(operands: dict[str, Any], is_coded: bool) -> dict[str, tuple[str, ...]]:
    """Returns those of the lists that the call must have, and of the optional ones that it has."""
    allowed: dict[str, tuple[str, ...]] = {}
    for role in ADAM.roles:
        if role.name in ("exp_avgs", "exp_avg_sqs"):
            allowed[role.name] = ("int8",) if is_coded else FLOATS
        elif role.is_blockwise:
            if is_coded:
                allowed[role.name] = ("float32",)
        elif role.name in operands or not role.optional:
            allowed[role.name] = tuple(map(dtype_name, role.dtypes))
    if is_coded and "max_exp_avg_sqs" in allowed:
        raise ValueError("it has max_exp_avg_sqs, but AMSGrad has no 8-bit moments")
    return allowed


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


class AdamTrial(ListTrial):
    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        dtypes = dict(case.operands)
        self.is_recorded = "steps" in dtypes
        step_dtype = getattr(torch, dtypes.pop("steps", "float32"))
        self.lists = {
            name: [self._tensor(name, shape, dtype) for shape in case.shapes] for name, dtype in dtypes.items()
        }
        sizes = {name: sum(tensor.nbytes for tensor in tensors) for name, tensors in self.lists.items()}
        self.bytes_moved = 2 * sum(sizes.values()) - (0 if "clip" in case.options else sizes["grads"])
        self.bytes_held = sum(sizes.values())
        self.steps = [torch.full((), _STEP, dtype=step_dtype, device=device) for _ in case.shapes]
        self.optimizer = None if self.is_recorded or "functional" in case.options else self._ours()
        self._taken = _STEP - 1 if self.optimizer is None else _STEP  # an optimizer counts the step, and others read t

    @staticmethod
    def covers(case: Case) -> list[AnyKernel]:
        kernels: list[AnyKernel] = [UPDATE]
        if "steps" not in dict(case.operands) and not {"functional", "eps_in_root"} & set(case.options):
            kernels.append(COUNT_STEPS)
        if "clip" in case.options:
            kernels += [CHUNK_SQUARES, TOTAL_SQUARES]
        return kernels

    def _tensor(self, name: str, shape: Sequence[int], dtype: str) -> Tensor:
        tensor = self.random(shape, dtype)
        if tensor.is_meta:  # it has no values, and arithmetic on it is slow
            return tensor
        if name in ("exp_avg_sqs", "max_exp_avg_sqs"):
            tensor.abs_().add_(0.01)
        if name == "compensations":
            tensor.mul_(2.0**-12)
        return tensor

    def _adopt(self, optimizer: Optimizer, lists: _Lists, keys: dict[str, str], steps: list[Tensor]) -> Optimizer:
        for index, param in enumerate(lists["params"]):
            param.grad = lists["grads"][index]
            state = {key: lists[name][index] for name, key in keys.items() if name in lists}
            optimizer.state[param] = state | {"step": steps[index]}
        return optimizer

    def _settings(self) -> dict[str, Any]:
        amsgrad = "max_exp_avg_sqs" in self.lists
        return {"lr": _LR, "betas": _BETAS, "eps": _EPS, "weight_decay": _DECAY, "amsgrad": amsgrad}

    def _optimizer_class(self) -> Callable[..., Optimizer]:
        return fused_ops.optim.Adam if "l2" in self.case.options else fused_ops.optim.AdamW

    def _ours(self) -> Optimizer:
        options, params = self.case.options, self.lists["params"]
        rounding = "auto" if "stochastic" in options else "nearest"
        optimizer: Optimizer
        if "eps_in_root" in options:
            optimizer = fused_ops.optim.AccumulatingAdam(params, _LR, _BETAS, _EPS, rounding=rounding)
            optimizer.param_groups[0]["step"] += _STEP
            return self._adopt(optimizer, self.lists, _STATE, self.steps)
        optimizer = self._optimizer_class()(
            params,
            **self._settings(),
            max_grad_norm=_MAX_NORM if "clip" in options else None,
            ema_decay=_EMA_DECAY if "emas" in self.lists else None,
            rounding="kahan" if "compensations" in self.lists else rounding,
        )
        if "scaled" in options:  # as a GradScaler sets them
            vars(optimizer)["grad_scale"] = torch.full((), _LOSS_SCALE, device=self.device)
            vars(optimizer)["found_inf"] = torch.zeros((), device=self.device)
        return self._adopt(optimizer, self.lists, _STATE | _EXTRA_STATE, self.steps)

    def _run_as_recorded(self) -> None:
        options, everyone = self.case.options, range(len(self.steps))
        zeros = [0] * len(everyone)
        owners = {role.name: everyone for role in ADAM.roles if role.optional and role.name in self.lists}
        decay = {"l2" if "l2" in options else "weight_decay": 0.0 if "eps_in_root" in options else _DECAY}
        values = {"lr": _LR, "beta1": _BETAS[0], "beta2": _BETAS[1], "eps": _EPS, "ema_decay": _EMA_DECAY, **decay}
        group = group_of("stochastic" in options or "compensations" in self.lists, seed=0, **values)
        step = Step(
            rule=ONERT_ADAM if "eps_in_root" in options else ADAM,
            lists={**self.lists, "steps": self.steps},
            owners={**owners},
            groups=[group, group._replace(stochastic=False)] if "nearest" in options else [group],
            group_indices=zeros,
            offsets=zeros,
        )
        take_step(step)

    def run(self) -> None:
        lists = self.lists
        if self.is_recorded:
            self._run_as_recorded()
            return
        if self.optimizer is None:
            tensors = (lists["params"], lists["grads"], lists["exp_avgs"], lists["exp_avg_sqs"], self.steps)
            fused_ops.adamw_step_(*tensors, lr=_LR, weight_decay=_DECAY, max_exp_avg_sqs=lists.get("max_exp_avg_sqs"))
            return
        if "eps_in_root" in self.case.options:  # each of its steps takes the gradients away
            for param, grad in zip(lists["params"], lists["grads"], strict=True):
                param.grad = grad
        self.optimizer.step()

    def _torch_step(self, lists: _Lists, taken: int, **flavour: Any) -> Callable[[], None]:
        """Returns a step of torch's optimizer, between its clipping and its EMA. Its state has the params' dtype."""
        params = [param.detach() for param in lists["params"]]
        lists = lists | {name: [t.to(params[0].dtype) for t in lists[name]] for name in _STATE if name in lists}
        on_device = flavour.get("fused") or flavour.get("capturable")
        steps = [torch.full((), float(taken), device=params[0].device if on_device else "cpu") for _ in params]
        kind = torch.optim.Adam if "l2" in self.case.options else torch.optim.AdamW
        optimizer = self._adopt(kind(params, **self._settings(), **flavour), lists | {"params": params}, _STATE, steps)

        def step() -> None:
            if "clip" in self.case.options and lists["grads"][0] is self.lists["grads"][0]:
                torch.nn.utils.clip_grad_norm_(params, _MAX_NORM)
            optimizer.step()
            if "emas" in lists:
                torch._foreach_lerp_(lists["emas"], [p.to(lists["emas"][0].dtype) for p in params], 1 - _EMA_DECAY)

        return step

    def _native_step(self) -> Callable[[], object]:
        """A function's peer is torch's function, which spares it the optimizer's Python."""
        if "functional" not in self.case.options:
            return self._torch_step(self.lists, _STEP, fused=True)
        lists = [self.lists.get(name, []) for name in ("params", "grads", *_STATE)]
        settings = {"lr": _LR, "beta1": _BETAS[0], "beta2": _BETAS[1], "weight_decay": _DECAY, "eps": _EPS}
        switches = {"amsgrad": "max_exp_avg_sqs" in self.lists, "maximize": False}
        return functools.partial(torch_internals.fused_adamw(), *lists, self.steps, **settings, **switches)

    def _npu_step(self) -> Callable[[], object]:
        entries = list(zip(*self.lists.values(), strict=True))
        return functools.partial(npu_operators.adamw_step_, entries, self._taken, _LR, _BETAS, _DECAY, _EPS)

    def _optimi_step(self) -> Callable[[], object]:
        import optimi

        return optimi.AdamW(self.lists["params"], lr=_LR, betas=_BETAS, weight_decay=_DECAY, eps=_EPS).step

    def peers(self) -> Peers:
        step = functools.partial(self._torch_step, self.lists, _STEP)
        peers: Peers = {
            "eager": step,
            "compile": lambda: torch.compile(step(capturable=self.device.type != "cpu")),
            "native": self._native_step,
        }
        if len(self.lists) == 4 and not {"clip", "l2", "eps_in_root", "scaled"} & set(self.case.options):
            has_one_dtype = len({tensors[0].dtype for tensors in self.lists.values()}) == 1
            if has_one_dtype and npu_operators.can_run(self.device):
                peers[npu_operators.PEER] = self._npu_step
            if importlib.util.find_spec("optimi"):
                peers["optimi"] = self._optimi_step
        return peers

    @functools.cached_property
    def _samples(self) -> dict[str, Sample]:
        return {name: Sample(self.case, tensors) for name, tensors in self.lists.items()}

    def _start(self) -> dict[str, Tensor]:
        return self._as_floats({name: _joined(sample.start) for name, sample in self._samples.items()})

    def _as_floats(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        return stored

    def _rewind(self) -> None:
        for sample in self._samples.values():
            sample.restore()
        for step in self.steps:
            step.fill_(_STEP)
        if self.optimizer is not None and "eps_in_root" in self.case.options:
            self.optimizer.param_groups[0]["step"].fill_(_STEP)

    def _grad_factor(self) -> float:
        factor = 1 / _LOSS_SCALE if "scaled" in self.case.options else 1.0
        if "clip" in self.case.options:
            norm = factor * sum(self.exact(grad).square().sum().item() for grad in self.lists["grads"]) ** 0.5
            factor *= min(1.0, _MAX_NORM / (norm + 1e-6))
        return factor

    def _stepped(self, start: dict[str, Tensor]) -> dict[str, Tensor]:
        """Takes PyTorch's step from `start`, which it overwrites, at the precision of its parameters."""
        params = start["params"]
        taken = self._taken
        start |= {name: start[name].to(params.dtype) for name in ("grads", *_STATE) if name in start}
        start["grads"] *= self._grad_factor()
        if "eps_in_root" not in self.case.options:
            self._torch_step({name: [tensor] for name, tensor in start.items()}, taken)()
            return start
        m = start["exp_avgs"].lerp_(start["grads"], 1 - _BETAS[0]) / (1 - _BETAS[0] ** (taken + 1))
        v = start["exp_avg_sqs"].lerp_(start["grads"].square(), 1 - _BETAS[1]) / (1 - _BETAS[1] ** (taken + 1))
        params -= _LR * m / (v + _EPS).sqrt()
        return start

    @functools.cached_property
    def _oracle(self) -> dict[str, Tensor]:
        start = {name: self.exact(tensor) for name, tensor in self._start().items()}
        start["params"] += start.pop("compensations", 0)
        return self._stepped(start)

    def _judge(self, name: str, got: Tensor, oracle: dict[str, Tensor]) -> accuracy.Verdict:
        is_random = got.dtype == torch.bfloat16 and ("compensations" in self.lists or "stochastic" in self.case.options)
        return (accuracy.judge_stochastic if is_random else accuracy.judge)(name, got, oracle[name])

    def verdicts(self, with_eager: bool = False) -> list[accuracy.Verdict]:
        self._rewind()
        oracle = dict(self._oracle)
        self.run()
        after = self._as_floats({name: _joined(sample.views) for name, sample in self._samples.items()})
        if "emas" in oracle:  # the average follows the parameter as it is stored
            oracle["emas"] = self.exact(self._start()["emas"]).lerp(self.exact(after["params"]), 1 - _EMA_DECAY)
        theirs = self._stepped(self._start()) if with_eager else {}

        verdicts = []
        for name in [name for name in oracle if name != "grads"]:
            if "compensations" in after and name == "params":  # together, these two hold 16 bits of mantissa
                verdict = accuracy.judge(name, after[name].float() + after["compensations"], oracle[name], 2.0**-16)
            else:
                verdict = self._judge(name, after[name], oracle)
            if with_eager:
                eager_error = accuracy.relative_error(theirs[name].to(self.oracle_device), oracle[name])
                verdict = verdict._replace(eager_error=eager_error)
            verdicts.append(verdict)
        return verdicts


class AclnnAdamTrial(AdamTrial):
    """Runs a "functional" case through `aclnn`, with a call for each tensor."""

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self._entries = list(zip(*self.lists.values(), self.steps, strict=True))

    def run(self) -> None:
        for param, grad, m, v, step in self._entries:
            fused_ops.aclnn.apply_adam_w_v2(param, m, v, None, grad, step, _LR, *_BETAS, _DECAY, _EPS, False, False)
