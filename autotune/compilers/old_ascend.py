"""Compiles a job with an older Triton-Ascend, in the Python that has it. Two releases cannot share an environment."""

import functools
import multiprocessing
import os
import subprocess
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NamedTuple

from fused_ops_autotune.compilers.jobs import Job, Outcome

Compile = Callable[[Job], Outcome]


class OldStack(NamedTuple):
    python: str  # which has Triton-Ascend, and this same fused_ops
    bishengir: str  # a folder, as BISHENGIR_BIN names one


@functools.cache
def _server_in(python: str) -> Connection:
    """Starts a process that ends when this one does."""
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        script = f"import {__name__} as server; server.serve({theirs.fileno()})"
        subprocess.Popen([python, "-c", script], pass_fds=[theirs.fileno()])
    return ours


def compile_in(stack: OldStack, compile_job: Compile, job: Job) -> Outcome:
    """Returns what `compile_job` gives there. If that process dies, this raises, since no job should take the blame."""
    server = _server_in(stack.python)
    try:
        server.send((stack.bishengir, compile_job, job))
        return server.recv()
    except (EOFError, ConnectionError):
        raise RuntimeError(f"{stack.python} ended before it had compiled {job.function.name}") from None


def serve(descriptor: int) -> None:
    client = Connection(descriptor)
    while True:
        try:
            os.environ["BISHENGIR_BIN"], compile_job, job = client.recv()
        except EOFError:
            return
        client.send(compile_job(job))
