"""Asks Huawei's timing model, which comes with Triton-Ascend 3.6, how long a launch would take on an Atlas A2.

It prices the operations in one program's TTIR. Its answers are estimates, and docs/audit.md says what they leave out.
"""

import contextlib
import dataclasses
import functools
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple
from unittest import mock

from fused_ops_autotune.compilers import ascend
from fused_ops_autotune.compilers.counts import ASCEND_BYTES_A_SECOND
from fused_ops_autotune.compilers.jobs import Job, MissingCompiler

from fused_ops.backends.ascend import has_triton_ascend, is_950
from fused_ops.backends.base import Target
from fused_ops.multi_tensor.configs import ListConfig
from fused_ops.rows.plans import RowPlan
from fused_ops.runtime.plans import Plan
from fused_ops.sizes import ceil_div

# The model has no price for these two, which are the same instructions on an Ascend as their plain forms.
_PLAIN_FORMS = {"tt.precise_sqrt": "math.sqrt", "tt.precise_divf": "arith.divf"}
_LOOP = re.compile(r"(?m)^(?P<indent> *)(?P<start>.*scf\.for %\w+ = \S+ to )(?P<bound>\S+)(?= step)")


class Question(NamedTuple):
    """Holds what the model must know of a launch, in a form that can be sent to a compiler process."""

    job: Job
    integers: tuple[tuple[str, int], ...]  # the real arguments, for which a job has only stand-ins
    programs: int
    chunk: int | None = None  # of a list kernel, in elements


class NoEstimate(Exception):
    """Triton's front end or the model has failed, and the message says how."""


def describes(target: Target) -> bool:
    return target.backend == "ascend" and not is_950(target)


def is_installed() -> bool:
    if not has_triton_ascend():
        return False
    from triton._C.libtriton import ascend as native

    return hasattr(native, "run_costmodel_inproc")


def require() -> None:
    if not is_installed():
        raise MissingCompiler("Huawei's timing model is not here. It comes with Triton-Ascend 3.6")


def floor_seconds(plan: Plan) -> float:
    """Returns the time that the large operands take at the memory's rated speed, if each moves once."""
    problem, config = plan.problem, plan.config
    per_element: float = sum(problem.per_element)
    if isinstance(config, ListConfig):  # whose kernel may use only some of its operator's lists
        per_element = sum(plan.kernel.tiling.bytes_moved(problem, config)) / config.block
    return problem.elements * per_element / ASCEND_BYTES_A_SECOND


def question_about(plan: Plan, job: Job) -> Question | None:
    """Returns None for a launch that streams neither rows nor the chunks of a list."""
    integers = {name: value for name, value in plan.call.arguments.items() if type(value) is int}
    (programs,) = plan.call.grid
    job = dataclasses.replace(job, options=())  # which change nothing that the model reads
    if isinstance(plan, RowPlan):
        return Question(job, tuple(integers.items()), programs)
    if isinstance(plan.config, ListConfig) and job.read_bytes:
        # The lengths of the tensors are in device memory, so the list is taken as one tensor of whole chunks.
        integers["chunks"] = ceil_div(plan.problem.elements, plan.config.chunk)
        return Question(job, tuple(integers.items()), min(programs, integers["chunks"]), plan.config.chunk)
    return None


class _FrontEndDone(BaseException):
    """Carries the TTIR out of `triton.compile`, which would take an Exception for a failure."""


def _stop(module: Any, *_: object) -> None:
    raise _FrontEndDone(str(module))


@functools.cache
def _ttir_of(job: Job) -> str:
    """Runs only the front end, which takes a small part of a compilation's time."""
    try:
        with mock.patch("triton.backends.ascend.compiler.ttir_to_linalg", _stop):
            return ascend.lower(job).ttir
    except _FrontEndDone as done:
        return done.args[0]


def _with_known_bounds(ttir: str, chunk: int) -> str:
    """Gives a list kernel's loops bounds that the model can work out, in place of those that are loaded from memory.

    The outermost loop then covers all the chunks, and a loop over blocks a whole chunk.
    """

    def bounded(loop: re.Match[str]) -> str:
        if loop["bound"] == "%search_steps":
            return loop[0]
        is_outermost = len(loop["indent"]) == outermost
        return loop["indent"] + loop["start"] + ("%chunks" if is_outermost else "%whole_chunk")

    outermost = min(len(loop["indent"]) for loop in _LOOP.finditer(ttir))
    constant = f"%whole_chunk = arith.constant {chunk} : i32"
    return re.sub(r"tt\.func public.*\n", lambda head: f"{head[0]}{constant}\n", _LOOP.sub(bounded, ttir), count=1)


@contextlib.contextmanager
def _capturing_stderr() -> Iterator[IO[str]]:
    """The model's C++ writes its errors there, and a warning that it uses its built-in description of the chip."""
    sys.stderr.flush()
    with tempfile.TemporaryFile("w+") as captured:
        original = os.dup(2)
        os.dup2(captured.fileno(), 2)
        try:
            yield captured
        finally:
            os.dup2(original, 2)
            os.close(original)


def _seconds_of_first_program(question: Question) -> float:
    """No other program has more tasks."""
    from triton._C.libtriton import ascend as native

    ttir = _ttir_of(question.job)
    for precise, plain in _PLAIN_FORMS.items():
        ttir = ttir.replace(precise, plain)
    if question.chunk is not None:
        ttir = _with_known_bounds(ttir, question.chunk)
    signature = next(line for line in ttir.splitlines() if "tt.func public" in line)
    # The model takes a loop's counter for the first argument, which is a pointer. So zero there means the first task.
    integers = dict(question.integers)
    bindings = [f"arg{place}={integers.get(name, 0)}" for place, name in enumerate(re.findall(r"%(\w+): ", signature))]
    bindings += ["pid_x=0", f"num_programs_x={question.programs}"]
    options = ["-ascend-perf-model", f"arg-bindings={','.join(bindings)}", "-allow-unregistered-dialect"]
    with _capturing_stderr() as errors:
        try:
            answer = native.run_costmodel_inproc(ttir, options)
        except RuntimeError as error:
            errors.seek(0)
            raise RuntimeError(f"{error}: {errors.read()}") from None
    return float(answer.removeprefix("Estimated Time:").removesuffix("us\n")) / 1e6


def seconds(question: Question) -> float:
    """Returns the estimate for the whole launch. Only compiler processes call it."""
    try:
        return _seconds_of_first_program(question) * ceil_div(question.programs, question.job.target.cores)
    except Exception as error:  # which may not be fit to send to another process
        raise NoEstimate(" ".join(str(error).split())[-400:]) from None
