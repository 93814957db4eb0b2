"""Compiles jobs in parallel, in other processes: their stand-in driver and their crashes stay there."""

import functools
import re
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from fused_ops_autotune.compilers import ascend, cpu, gpu, timing_model
from fused_ops_autotune.compilers.jobs import Job, Outcome
from fused_ops_autotune.compilers.old_ascend import OldStack, compile_in
from joblib import cpu_count
from joblib.externals.loky import ProcessPoolExecutor

from fused_ops.backends.base import Target


class Compiler(NamedTuple):
    require: Callable[[Target], str]
    compile_job: Callable[[Job], Outcome]


COMPILERS = {  # by backend
    "ascend": Compiler(ascend.require, ascend.compile_job),
    "cpu": Compiler(cpu.require, cpu.compile_job),
    "gpu": Compiler(gpu.require, gpu.compile_job),
}


def require(target: Target) -> str:
    """Returns the compiler's name and version, or raises MissingCompiler."""
    return COMPILERS[target.backend].require(target)


def _compile(job: Job) -> Outcome:
    try:
        return COMPILERS[job.target.backend].compile_job(job)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        lines = str(cause).strip().splitlines() or [type(cause).__name__]
        # Triton-Ascend puts a frame of its own around a stage's message.
        telling = [line for line in lines if re.search(r"gave no HIVM|error: \S", line)]
        return Outcome([f"does not compile: {(telling[0] if telling else lines[-1])[:400]}"])


class Pool:
    """Each distinct job is compiled once. GPU binaries land in Triton's cache, where a later launch finds them."""

    def __init__(self) -> None:
        # Not the standard library's: its workers run the caller's script again, and with it the call to `tune`.
        # Nor can they be killed at Ctrl-C, and it counts cores without regard to a container's quota.
        self._executor = ProcessPoolExecutor(cpu_count(), env={"TRITON_INTERPRET": "0"})
        self._futures: dict[tuple[Job, OldStack | None], Future[Outcome]] = {}
        self._estimates: dict[timing_model.Question, Future[float]] = {}

    def submit(self, job: Job, stack: OldStack | None = None) -> "Future[Outcome]":
        """With no `stack`, the compilers are those of this environment."""
        if (job, stack) not in self._futures:
            compile_job = _compile if stack is None else functools.partial(compile_in, stack, _compile)
            self._futures[job, stack] = self._executor.submit(compile_job, job)
        return self._futures[job, stack]

    def estimate(self, question: timing_model.Question) -> "Future[float]":
        if question not in self._estimates:
            self._estimates[question] = self._executor.submit(timing_model.seconds, question)
        return self._estimates[question]

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown(kill_workers=True)
