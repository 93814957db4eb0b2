"""What a row operator declares. The engine does the rest: its ops, autograd, checks of memory, caching and launches."""

import abc
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from fused_ops.backends.calls import Pointers
from fused_ops.checks import FLOATS, check_device, check_dtype, check_shape, check_tensor
from fused_ops.errors import ArgumentError
from fused_ops.rows.operands import Output, Outputs, Record, Settings, given
from fused_ops.rows.plans import RowPlan
from fused_ops.runtime.plans import LaunchContext
from fused_ops.runtime.specs import AnyKernel

Tensors = Mapping[str, Tensor]
ComputeGradients = Callable[["RowOperator", Record, Outputs], Tensors]


@dataclasses.dataclass(eq=False, kw_only=True)
class RowOperator(abc.ABC):
    name: str
    # Records whose fields are in the order of the kernels' pointers. The first operand is always given.
    operands: type[Record]
    backward_inputs: type[Record]  # `d_NAME` for a result's gradient, and then the operands and results to save
    arguments: tuple[str, ...]  # the operands that its op takes
    required: tuple[str, ...]
    constants: tuple[str, ...] = ()  # the operands that have no gradient
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)  # where callers know an operand by another name
    settings: tuple[str, ...] = ()  # as in a schema, such as "float eps"
    results: tuple[str, ...] = ("out",)
    statistics: tuple[str, ...] = ()  # the last of the results, if they are there only for backward
    forward_kernel: AnyKernel
    backward_kernel: AnyKernel

    def __post_init__(self) -> None:
        self.labels = {name: self.labels.get(name, name) for name in self.operands._fields}
        self.labels_in_order = tuple(self.labels.values())
        self.differentiable_results = tuple(name for name in self.results if name not in self.statistics)
        # Places are worked out here, since a warm call has no time to look up names.
        fields = self.operands._fields
        self._argument_places = [self.arguments.index(name) if name in self.arguments else -1 for name in fields]
        self._incoming_places = [
            self.backward_inputs._fields.index(f"d_{name}") for name in self.differentiable_results
        ]
        self._differentiable_operands = [name for name in fields if name not in self.constants]

    def unpacked(self, arguments: Sequence[Any]) -> tuple[Record, Settings]:
        """Returns the operands and the settings among the arguments of its op."""
        padded = *arguments, None
        operands = self.operands._make([padded[place] for place in self._argument_places])
        return operands, tuple(arguments[len(self.arguments) :])

    def with_incoming(self, saved: Sequence[Tensor | None], of_results: Sequence[Tensor | None]) -> Record:
        """Returns the backward's inputs: what was saved, with the results' gradients in their places."""
        inputs = list(saved)
        for number, place in enumerate(self._incoming_places):
            inputs[place] = of_results[number]
        return self.backward_inputs._make(inputs)

    @abc.abstractmethod
    def outputs(self, metas: Record, settings: Settings) -> Outputs:
        """Checks the arguments, and returns each result's shape and dtype. Sizes may be symbolic."""

    @abc.abstractmethod
    def plan_forward(self, metas: Record, settings: Settings, context: LaunchContext) -> RowPlan: ...

    @abc.abstractmethod
    def plan_backward(self, metas: Record, wanted: Outputs, settings: Settings, context: LaunchContext) -> RowPlan: ...

    @abc.abstractmethod
    def formula(self, operands: Record, settings: Settings) -> Tensors:
        """Computes the results in plain PyTorch, for the devices that have no kernels."""

    @abc.abstractmethod
    def gradient_formula(self, inputs: Record, wanted: Outputs, settings: Settings) -> Tensors:
        """Computes the gradients in plain PyTorch, in such a way that autograd can differentiate them again."""

    @abc.abstractmethod
    def recorded(self, metas: Record, settings: Settings) -> dict[str, object]:
        """Returns the call as a shapes file has it."""

    def new_result(self, lead: Tensor, output: Output) -> Tensor:
        return output.allocate(lead)

    def forward_pointers(self, operands: Record, results: Tensors, settings: Settings) -> Pointers:
        return (*operands, *map(results.get, self.results))

    def finish_forward(self, operands: Record, results: Tensors) -> None:  # noqa: B027 (most kernels write it all)
        """Fills whatever the forward kernel leaves of the results."""

    def backward_pointers(self, inputs: Record, gradients: Tensors, settings: Settings) -> Pointers:
        return (*inputs, *map(gradients.get, self._differentiable_operands))

    # What follows suits an operator that has one result besides its statistics, and that saves all its operands.

    def saved(self, operands: Record, results: Tensors, wanted: Collection[str]) -> Record:
        tensors = dict(zip(operands._fields, operands, strict=True), **results)
        return self.backward_inputs._make(map(tensors.get, self.backward_inputs._fields))

    def operands_in(self, inputs: Record) -> Record:
        return self.operands._make(getattr(inputs, name) for name in self.operands._fields)

    def check_backward(self, metas: Record, wanted: Outputs, settings: Settings) -> None:
        """Checks the arguments of the backward's op, since anyone can call it."""
        present, operands = given(metas), self.operands_in(metas)
        if missing := [name for name in ("d_out", *self.required, *self.statistics, *wanted) if name not in present]:
            raise ArgumentError(f"the backward of {self.name} needs {', '.join(missing)}")
        for name, output in self.outputs(operands, settings).items():
            field = name if name in self.statistics else f"d_{name}"
            check_shape(field, present[field].shape, output.shape)
            check_dtype(field, present[field].dtype, (output.dtype,) if name in self.statistics else FLOATS)
            check_device(field, present[field].device, self.labels_in_order[0], operands[0].device)
        for name, gradient in wanted.items():
            check_shape(f"the gradient of {name}", gradient.shape, present[name].shape)
            check_dtype(f"the gradient of {name}", gradient.dtype, (present[name].dtype,))

    def recorded_backward(self, metas: Record, wanted: Outputs, settings: Settings) -> dict[str, object] | None:
        """Returns the call as a shapes file has it, or None if all gradients are wanted, as forward's call implies."""
        operands = self.operands_in(metas)
        frozen = [self.labels[name] for name in given(operands) if name not in (*wanted, *self.constants)]
        return self.recorded(operands, settings) | {"frozen": frozen} if frozen else None

    def gradients(self, inputs: Record, wanted: Outputs, compute: ComputeGradients) -> Tensors:
        """Returns the wanted gradients. A result that was not used has None for its gradient in `inputs`."""
        return {} if inputs.d_out is None else compute(self, inputs, wanted)

    def check_types(self, operands: Record) -> None:
        for name in self.arguments:
            value = getattr(operands, name)
            if value is not None or name in self.required:
                check_tensor(self.labels[name], value)

    def check_constants(self, operands: Record) -> None:
        for name in self.constants:
            if getattr(getattr(operands, name), "requires_grad", False):
                raise ArgumentError(f"{name} requires grad, but {self.name} gives it no gradient; detach it")
