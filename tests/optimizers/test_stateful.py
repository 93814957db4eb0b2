"""Random histories of an optimizer, beside torch's in float64."""

import copy

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from support import DEVICE, Guarded, assert_near, exact, saved_and_loaded
from unusual_tensors import negated, zero_tensor

import fused_ops

SHAPES = [(6, 4), (), (0, 3), (33,), (2, 3, 4)]
which = st.integers(0, len(SHAPES) - 1)
layouts = st.sampled_from(["plain", "transposed", "padded", "misaligned", "negated"])
OPTIONS = {
    "lr": [0.0, 0.01, 0.1],
    "betas": [(0.5, 0.9), (0.0, 0.999)],
    "eps": [1e-3, 0.1],
    "weight_decay": [0.0, 0.2],
    "maximize": [False, True],
    "amsgrad": [False, True],
    "ema_decay": [0.5, 0.9],
}


class History(RuleBasedStateMachine):
    @initialize(name=st.sampled_from(["Adam", "AdamW"]), limit=st.sampled_from([None, 2.0]), seed=st.integers(0, 99))
    def start(self, name, limit, seed):
        torch.manual_seed(seed)
        self.name, self.limit, self.guarded = name, limit, Guarded()
        self.params = [self.guarded.make(shape, torch.float32) for shape in SHAPES]
        self.twins = [exact(param) for param in self.params]
        self.averages = {}
        self.ours = self.new(fused_ops.optim, self.params, max_grad_norm=limit, ema_decay=0.5)
        self.theirs = self.new(torch.optim, self.twins)
        for group in self.theirs.param_groups:
            group["ema_decay"] = 0.5

    def new(self, module, params, **options):
        return getattr(module, self.name)([{"params": params[:2]}, {"params": params[2:]}], 0.05, eps=1e-3, **options)

    def laid_out(self, values, layout):
        if layout == "negated":
            return negated(values)
        how = {
            "plain": {},
            "transposed": {"order": list(reversed(range(values.dim())))},
            "padded": {"padding": 3, "step": 2},
            "misaligned": {"offset": 1},
        }
        return self.guarded.make(values.shape, torch.float32, **how[layout]).copy_(values)

    @rule(gradients=st.lists(st.sampled_from(["none", "zero", "kept"]) | layouts, min_size=5, max_size=5))
    def step(self, gradients):
        for param, twin, kind in zip(self.params, self.twins, gradients, strict=True):
            if kind in ("none", "zero"):
                param.grad = None if kind == "none" else zero_tensor(param)
            elif kind != "kept":
                param.grad = self.laid_out(torch.randn(param.shape, device=DEVICE), kind)
            twin.grad = None if param.grad is None else torch.zeros_like(twin) + exact(param.grad)
        self.ours.step()
        self.step_theirs()

    def step_theirs(self):
        groups = [(g, twin) for g in self.theirs.param_groups for twin in g["params"] if twin.grad is not None]
        for group, twin in groups:
            self.averages.setdefault(twin, twin.clone())
            if group["amsgrad"] and self.theirs.state.get(twin):
                self.theirs.state[twin].setdefault("max_exp_avg_sq", torch.zeros_like(twin))
        if self.limit:
            torch.nn.utils.clip_grad_norm_(self.twins, self.limit)
        self.theirs.step()
        for group, twin in groups:
            self.averages[twin].lerp_(twin, 1 - group["ema_decay"])

    @rule(index=which, layout=layouts.filter(lambda layout: layout != "negated"))
    def replace_parameter(self, index, layout):
        self.params[index].data = self.laid_out(self.params[index], layout)

    @rule(index=which, key=st.sampled_from(["step", "exp_avg", "exp_avg_sq", "ema"]), layout=layouts)
    def replace_state(self, index, key, layout):
        if key in (state := self.ours.state.get(self.params[index], {})):
            state[key] = self.laid_out(state[key], layout)

    @rule(index=which)
    def view_transposed(self, index):
        """Gives the same addresses, in another shape."""
        param, twin = self.params[index], self.twins[index]
        states = self.ours.state.get(param, {}), self.theirs.state.get(twin, {})
        param.grad = twin.grad = None
        for state in states:
            state.update({key: value.permute(list(reversed(range(value.dim())))) for key, value in state.items()})
        for value in (param, twin, self.averages.get(twin, torch.zeros(()))):
            value.data = value.permute(list(reversed(range(value.dim()))))

    @rule(index=which, size=st.integers(0, 70))
    def resize(self, index, size):
        param, twin = self.params[index], self.twins[index]
        param.grad = twin.grad = None
        param.data = self.guarded.make((size,), torch.float32)
        twin.data = exact(param)
        for record, key in ((self.ours.state, param), (self.theirs.state, twin), (self.averages, twin)):
            record.pop(key, None)

    @rule(index=which, share=st.sampled_from([0, 0.5]))
    def free_and_gather(self, index, share):
        """Does as a sharding framework does. A step in between is refused, and changes nothing."""
        param = self.params[index]
        param.data, param.grad = param.clone(), torch.ones_like(param)
        values = param.clone()
        self.step(["kept"] * 5)
        values.copy_(param)
        param.untyped_storage().resize_(0)
        param.untyped_storage().resize_(int(share * param.numel()) * 4)
        if param.numel():
            with pytest.raises(fused_ops.ArgumentError, match="freed or shrunk"):
                self.ours.step()
        param.untyped_storage().resize_(values.nbytes)
        param.copy_(values)

    @rule(
        group=st.integers(0, 1),
        change=st.sampled_from([(key, value) for key, values in OPTIONS.items() for value in values]),
        as_tensor=st.booleans(),
    )
    def change_option(self, group, change, as_tensor):
        key, value = change
        self.theirs.param_groups[group][key] = value
        as_tensor = as_tensor and isinstance(value, float)
        self.ours.param_groups[group][key] = torch.tensor(value, device=DEVICE) if as_tensor else value

    @rule(way=st.sampled_from(["file", "into itself", "deepcopy"]))
    def save_and_load(self, way):
        if way == "deepcopy":
            for param in self.params:
                param.grad = None
            self.params, self.ours = copy.deepcopy((self.params, self.ours))
            return
        checkpoint = saved_and_loaded(self.ours.state_dict()) if way == "file" else self.ours.state_dict()
        if way == "file":
            self.ours = self.new(fused_ops.optim, self.params)
        self.ours.load_state_dict(checkpoint)

    @rule()
    def swap(self):
        with self.ours.swap_ema():
            for param, twin in zip(self.params, self.twins, strict=True):
                assert_near(param, self.averages.get(twin, twin), 2e-5)

    @invariant()
    def agrees_with_torch(self):
        self.guarded.check()
        for param, twin, average in zip(self.params, self.twins, self.ours.ema_parameters(), strict=True):
            assert_near(param, twin, 2e-5)
            assert_near(average, self.averages.get(twin, twin), 2e-5)
            for key, value in self.theirs.state.get(twin, {}).items():
                assert_near(self.ours.state[param][key], value, 2e-5)


EXAMPLES = {"": 40, "torch": 15} | ({"interpreter": 3} if DEVICE.type == "cpu" else {})


@pytest.mark.integration
@pytest.mark.parametrize(("backend", "examples"), EXAMPLES.items())
def test_any_history_matches_torch(backend, examples, monkeypatch):
    monkeypatch.setenv("FUSED_OPS_BACKEND", backend)
    run_state_machine_as_test(History, settings=settings(max_examples=examples, stateful_step_count=25))
