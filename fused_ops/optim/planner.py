"""Makes a distributed load bring all that a checkpoint holds for our optimizers, and nothing else.

torch's planner fills in the tensors of the state dict that it is given. This one first rebuilds each optimizer's part
of that dict in the checkpoint's form. `load_state_dict` then judges it like any other checkpoint.
"""

import collections
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, Metadata, ReadItem, TensorStorageMetadata

from fused_ops.errors import ArgumentError
from fused_ops.optim import blank_state
from fused_ops.optim.adam import coded_state
from fused_ops.optim.checkpoints import MISPLACED
from fused_ops.optim.groups import ParamGroup

_Path = tuple[str | int, ...]
_State = dict[str, Any]
# Every group of ours has one of these, and none of torch's has.
_OUR_OPTIONS = ("rounding", "rows")


class _Group(NamedTuple):
    """Holds a group whose saved list of parameters is yet to be read."""

    options: ParamGroup
    saved_state: dict[Any, _State]


def _dicts(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, dict[Any, Any]]]:
    """Yields every dict at any depth, with the path that torch saves it under."""
    if isinstance(value, dict):
        yield path, value
        for key, child in value.items():
            yield from _dicts(child, (*path, str(key)))
    elif isinstance(value, list):
        for index, child in enumerate(value):
            yield from _dicts(child, (*path, index))


def _is_our_optimizer(entries: dict[Any, Any]) -> bool:
    groups = entries.get("param_groups")
    if not isinstance(groups, list) or not isinstance(entries.get("state"), dict):
        return False
    return any(name in group for group in groups for name in _OUR_OPTIONS)


def _tree(leaves: dict[_Path, Any]) -> Any:
    """Returns nested dicts that have each leaf at its path."""
    if () in leaves:
        return leaves[()]
    children = collections.defaultdict[str | int, dict[_Path, Any]](dict)
    for path, leaf in leaves.items():
        children[path[0]][path[1:]] = leaf
    return {key: _tree(child) for key, child in children.items()}


def _to_fill(saved: Any, like: Any = None) -> Any:
    """Returns new containers and tensors for a saved value. A tensor of its shape in `like` gives the sharding."""
    if isinstance(saved, dict):
        children = {key: _to_fill(child) for key, child in saved.items()}
        is_list = all(isinstance(key, int) for key in children)
        return [children[index] for index in sorted(children)] if is_list else children
    if not isinstance(saved, TensorStorageMetadata):
        return None
    if isinstance(like, Tensor) and like.size() == saved.size:
        return like.to(dtype=saved.properties.dtype).clone()
    return torch.empty(saved.size, dtype=saved.properties.dtype, device="cpu")


def _is_alike(own: Any, saved: Any) -> bool:
    are_tensors = isinstance(own, Tensor) and isinstance(saved, TensorStorageMetadata)
    return are_tensors and (own.size(), own.dtype) == (saved.size, saved.properties.dtype)


def _state_to_fill(saved: dict[str, Any], own: _State, may_reuse: bool) -> _State:
    like_param = coded_state.codes_as_parameter(own) if coded_state.is_coded(own) else own.get("exp_avg")
    if coded_state.is_coded(saved) and not coded_state.is_coded(own) and isinstance(like_param, Tensor):
        own = own | coded_state.zeros(like_param)
    state = {}
    for key, value in saved.items():
        is_reused = may_reuse and _is_alike(own.get(key), value)
        state[key] = own[key] if is_reused else _to_fill(value, own.get(key, like_param))
    return state


def _refuse_flat_state_that_is_not_asked_for(path: _Path, entries: dict[Any, Any], metadata: Metadata) -> None:
    """torch gives an optimizer only the flattened keys that it already has, whatever a planner reads."""
    suffixes = tuple(f".{name}" for name in _OUR_OPTIONS)
    keys = [key for key in map(str, entries) if key.startswith("param_groups.") and key.endswith(suffixes)]
    ours = {"state" + key.removeprefix("param_groups").rpartition(".")[0] for key in keys}
    for saved_path in metadata.planner_data.values() if ours else ():
        key = str(saved_path[-1])
        if saved_path[:-1] == path and key.rpartition(".")[0] in ours and key not in entries:
            raise ArgumentError(
                f"the checkpoint has {key}, and the optimizer does not. A flattened state dict cannot bring new keys; "
                "expected an optimizer of the class and with the options of the one that was saved"
            )


class CheckpointLedPlanner(DefaultLoadPlanner):
    def set_up_planner(
        self, state_dict: dict[str, Any], metadata: Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        if metadata is None or metadata.planner_data is None:
            raise ArgumentError(
                "the checkpoint does not record how its keys nest; expected one that torch's planner saved"
            )
        self._groups: dict[_Path, _Group] = {}
        self._states: dict[_Path, _State] = {}
        for path, entries in list(_dicts(state_dict)):
            if _is_our_optimizer(entries):
                leaves = {
                    saved_path[len(path) :]: metadata.state_dict_metadata[name]
                    for name, saved_path in metadata.planner_data.items()
                    if saved_path[: len(path)] == path
                }
                self._rebuild(path, entries, _tree(leaves))
            else:
                _refuse_flat_state_that_is_not_asked_for(path, entries, metadata)
        super().set_up_planner(state_dict, metadata, is_coordinator)

    def _rebuild(self, path: _Path, optimizer: dict[str, Any], saved: Any) -> None:
        """Without saved groups it changes nothing, and so torch reports the keys that are missing."""
        if not isinstance(saved, dict) or not isinstance(saved.get("param_groups"), dict):
            return
        self._refuse_surplus_state(optimizer["param_groups"], saved.get("state", {}))
        # Blank tensors spare a second copy of the state. Any others must outlast a load that is refused.
        may_reuse = all(map(blank_state.is_blank, optimizer["state"].values()))
        state: dict[Any, _State] = {}
        for index, own in enumerate(optimizer["param_groups"]):
            for key in own["params"]:
                saved_state = saved.get("state", {}).get(str(key), {})
                state[key] = _state_to_fill(saved_state, optimizer["state"].get(key, {}), may_reuse)
                self._states[(*path, "state", str(key))] = state[key]
            saved_group = saved["param_groups"].get(index, {})
            options = {name: _to_fill(value, own.get(name)) for name, value in saved_group.items()}
            options["params"] = own["params"]
            if "params" not in saved_group:
                options[MISPLACED] = [key for key in own["params"] if state[key]]
            optimizer["param_groups"][index] = options
            self._groups[(*path, "param_groups", index)] = _Group(options, state)
        optimizer["state"] = state

    def _refuse_surplus_state(self, groups: list[ParamGroup], saved_state: dict[str, Any]) -> None:
        """A partial load goes by names. Numbers would give a parameter the state of another."""
        keys = [key for group in groups for key in group["params"]]
        if self.allow_partial_load and all(isinstance(key, str) for key in keys):
            return
        own = set(map(str, keys))
        if surplus := [key for key, state in saved_state.items() if key not in own and isinstance(state, dict)]:
            raise ArgumentError(
                f"the checkpoint has state for the parameters {surplus!r:.200}, which the optimizer lacks. To leave it "
                "out, load by name with get_optimizer_state_dict, and give the planner allow_partial_load=True"
            )

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        """Keeps each group's own parameters, and notes those that the checkpoint has elsewhere or not at all."""
        *container, key = self.mappings[read_item.dest_index.fqn]
        group, state = self._groups.get(tuple(container)), self._states.get(tuple(container))
        if group is not None and key == "params":
            saved_params = set(torch.load(value, weights_only=True))
            absent = [name for name in group.options["params"] if name not in saved_params]
            group.options[MISPLACED] = [
                name for name in absent if group.saved_state[name] or not self.allow_partial_load
            ]
        elif state is not None:  # torch would file it under the text of a parameter's number
            state[str(key)] = torch.load(value, weights_only=False)
        else:
            super().load_bytes(read_item, value)
